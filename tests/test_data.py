import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_rotreg.experiments import sources
from lightning_rotreg.experiments.data import ImageData
from lightning_rotreg.experiments.models import build_net

PIXELS = np.random.default_rng(0).integers(256, size=(40, 6, 8, 3), dtype=np.uint8)
LABELS = np.arange(40) % 2


def npz(**changes):
    arrays = {"train_images": PIXELS, "train_labels": LABELS, "test_images": PIXELS, "test_labels": LABELS} | changes
    np.savez("data.npz", **{key: value for key, value in arrays.items() if value is not None})
    return "data.npz"


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None].astype(np.uint8), LABELS.astype(float), LABELS == 1])
@pytest.mark.parametrize("images", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS.astype(np.int64)])
def test_ordinary_arrays_read_alike(images, labels):
    test = ImageData(npz(test_images=images, test_labels=labels)).splits["test"]
    assert torch.equal(test.images, torch.from_numpy(PIXELS).permute(0, 3, 1, 2))
    assert test.labels.tolist() == LABELS.tolist()


def test_missing_splits_are_cut_from_training_the_same_way_each_time():
    path = npz(train_images=PIXELS[..., 0], test_images=None, test_labels=None)
    first, second = ImageData(path), ImageData(path)
    assert (first.image_shape, first.class_counts) == ([1, 6, 8], [16, 16])
    assert sorted(int(name) for split in first.splits.values() for name in split.names) == list(range(40))
    assert first.splits["val"].names == second.splits["val"].names
    assert first.splits["val"].labels.bincount().tolist() == [2, 2]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_labels": np.array([Trap()] * 40)}, "plain arrays"),
        ({"train_labels": None}, "must hold the arrays"),
        ({"train_labels": LABELS[:5]}, "one class per image"),
        ({"train_labels": np.eye(2)[LABELS]}, "one class per image"),
        ({"train_labels": LABELS - 1}, "class numbers"),
        ({"train_labels": LABELS.astype(str)}, "class numbers"),
        ({"train_labels": 0 * LABELS, "test_labels": 0 * LABELS}, "only one class"),
        ({"train_images": np.zeros((40, 8, 8, 8))}, "must be shaped"),
        ({"train_images": PIXELS * np.nan}, "finite floats"),
        ({"test_images": PIXELS[:, :5]}, "image_size"),
    ],
)
def test_bad_arrays(changes, message):
    with pytest.raises(ValueError, match=message):
        ImageData(npz(**changes))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:500] + b"x" * 9 + b[509:]])
def test_a_corrupt_file(damage):
    path = Path(npz())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"Cannot read data\.npz.*Fetch it again"):
        ImageData(str(path))


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="DataModule of your own"):
        ImageData(npz())


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_a_folder_as_people_really_save_it():
    grey, exif = PIXELS[0, ..., 0], Image.Exif()
    exif[0x0112] = 6  # Shot with the camera on its side.
    for split in ("Train", "valid"):
        for name in ("=cat", "dog"):
            save(f"d/{split}/{name}/a.png", Image.fromarray(grey))
    save("d/test/dog/1.PNG", Image.fromarray(grey.astype(np.uint16) * 257))
    save("d/test/dog/2.png", Image.fromarray(grey).convert("RGBA"))
    save("d/test/dog/3.png", Image.fromarray(np.rot90(grey)), exif=exif)
    save("d/test/dog/more/4.tif", Image.fromarray(grey))
    save("d/Train/.ipynb_checkpoints/a.png", Image.fromarray(grey))
    Path("d/test/dog/._1.png").write_text("resource fork")
    Path("d/test/dog/Thumbs.db").write_text("thumbnails")
    data = ImageData("d")
    assert (data.class_counts, data.splits["test"].labels.tolist()) == ([1, 1], [1] * 4)
    torch.testing.assert_close(data.splits["test"].images, torch.from_numpy(grey / 255).float().expand(4, 3, 6, 8))


def test_bad_folders():
    for number in range(6):
        save(f"d/{number % 2}/{number}.png", Image.fromarray(PIXELS[0, number % 3 :]))
    with pytest.raises(ValueError, match="differ in size"):
        ImageData("d")
    assert ImageData("d", image_size=5).image_shape == [3, 5, 5]
    Path("d/0/0.png").write_text("not a picture")
    with pytest.raises(ValueError, match=r"Cannot read the image d.0.0\.png"):
        ImageData("d")
    with pytest.raises(ValueError, match="no images in class folders"):
        ImageData("d/1")


def test_torchvision_sets():
    with pytest.raises(ValueError, match="download=true"):
        ImageData("MNIST")
    with pytest.raises(ValueError, match="unpickling"):
        ImageData("CIFAR10")
    raw = Path("MNIST/raw")
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 40, 6, 8) + PIXELS[..., 0].tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 40) + bytes(LABELS.tolist()))
    assert torch.equal(ImageData("MNIST").splits["test"].images[:, 0], torch.from_numpy(PIXELS[..., 0]))


@pytest.mark.parametrize(
    ("name", "count"), [("lenet1", 52_634), ("lenet2", 178_730), ("lenet3.5", 378_298), ("compact_resnet", 20_806)]
)
def test_the_papers_nets_have_the_papers_sizes(name, count):
    net = build_net(name, (1, 28, 28), 10)
    assert sum(parameter.numel() for parameter in net.parameters()) == count
    assert net(torch.randn(2, 1, 28, 28)).shape == (2, 10)


def test_torchvision_nets_by_name():
    assert build_net("resnet18", (1, 32, 32), 4)(torch.randn(2, 1, 32, 32)).shape == (2, 4)
    with pytest.raises(ValueError, match="Nearest names: 'resnet18'"):
        build_net("resnet-18", (1, 32, 32), 4)
