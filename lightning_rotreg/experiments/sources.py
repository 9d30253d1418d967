"""Read labelled images into memory from an .npz file, an image folder or a torchvision data set."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms.v2.functional import resize, to_dtype

MAX_BYTES = 8 * 2**30
SPLITS = ("train", "val", "test")

_BY_FLAG = ({"train": True}, {"train": False})
_BY_NAME = ({"split": "train"}, {"split": "test"})
# The arguments for the training and test splits. CIFAR is missing on purpose: its files are pickles.
TORCHVISION_SETS: dict[str, tuple[dict[str, Any], ...]] = {
    **dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST", "USPS"), _BY_FLAG),
    **dict.fromkeys(("SVHN", "STL10", "GTSRB", "DTD", "Flowers102"), _BY_NAME),
    "EuroSAT": ({},),
}


@dataclass
class Split:
    """Images as (N, C, H, W), in uint8 or float32, with a label and a name for each."""

    images: Tensor
    labels: Tensor
    names: list[str]

    def take(self, rows: Tensor) -> "Split":
        return Split(self.images[rows], self.labels[rows], [self.names[row] for row in rows.tolist()])


def read_source(source: str, root: str, download: bool, size: int | None) -> dict[str, Split]:
    """The splits that ``source`` has. There is always a "train"."""
    path = Path(source).expanduser()
    if source in TORCHVISION_SETS:
        splits = _read_torchvision(source, root, download, size)
    elif path.is_dir():
        splits = _read_folder(path, size)
    elif path.is_file():
        splits = _read_npz(path, size)
    elif source.startswith("CIFAR"):
        raise ValueError(f"torchvision reads {source} by unpickling it, which can run code. Pass it as an .npz file.")
    else:
        raise ValueError(
            f"data.source={source!r} is no file or folder, nor one of the torchvision sets "
            f"{', '.join(TORCHVISION_SETS)}."
        )
    if len({split.images.shape[2:] for split in splits.values()}) > 1:
        raise ValueError(f"The splits of {source} have images of different sizes. Set --data.image_size.")
    channels = max(split.images.shape[1] for split in splits.values())
    for split in splits.values():
        if split.images.shape[1] not in (1, channels):
            raise ValueError(f"The splits of {source} have different numbers of channels. Make them alike.")
        split.images = split.images.expand(-1, channels, -1, -1)
    return splits


def _read_npz(path: Path, size: int | None) -> dict[str, Split]:
    wanted = [f"{split}_{kind}" for split in SPLITS for kind in ("images", "labels")]
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            found = file.files
            archive: Any = file.zip
            unpacked = sum(entry.file_size for entry in archive.infolist() if entry.filename[:-4] in wanted)
            arrays = {key: file[key] for key in wanted if key in found and unpacked <= MAX_BYTES}
    except Exception as error:  # zipfile, zlib and NumPy each have exceptions of their own.
        raise ValueError(
            f"Cannot read {path} as an .npz of plain arrays: {error}. Fetch it again, or save numeric arrays with "
            "numpy.savez."
        ) from error
    _check_bytes(unpacked, path)
    splits = {}
    for split in SPLITS:
        keys = f"{split}_images", f"{split}_labels"
        if split != "train" and not any(key in arrays for key in keys):
            continue
        if not all(isinstance(arrays.get(key), np.ndarray) for key in keys):
            raise ValueError(f"{path} must hold the arrays {keys[0]} and {keys[1]}. It holds: {', '.join(found)}.")
        images, labels = _image_array(arrays[keys[0]], f"{keys[0]} in {path}"), arrays[keys[1]]
        labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
        if labels.shape != (len(images),):
            raise ValueError(
                f"{keys[1]} in {path} must give one class per image, shaped ({len(images)},) or ({len(images)}, 1), "
                f"got {labels.shape}."
            )
        if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels < 10_000) & (labels % 1 == 0)).all():
            raise ValueError(f"{keys[1]} in {path} must be class numbers 0, 1, 2 and so on, below 10,000.")
        if len(images):
            _check_bytes(len(images) * images.shape[1] * (size or 0) ** 2 * images.element_size(), path)
            images = images if size is None else resize(images, [size, size])
            splits[split] = Split(images, torch.from_numpy(labels.astype(np.int64)), list(map(str, range(len(images)))))
    if "train" not in splits:
        raise ValueError(f"train_images in {path} is empty. It needs at least two classes of images.")
    return splits


def _image_array(array: np.ndarray[Any, Any], what: str) -> Tensor:
    """(N, H, W), (N, H, W, C) or (N, C, H, W) as (N, C, H, W)."""
    if array.ndim == 3:
        array = array[:, None]
    elif array.ndim == 4 and array.shape[3] <= 4:
        array = array.transpose(0, 3, 1, 2)
    elif array.ndim != 4 or array.shape[1] > 4:
        raise ValueError(f"{what} must be shaped (N, H, W), or have up to 4 channels first or last, got {array.shape}.")
    kind = array.dtype.kind
    if kind in "fb" and np.isfinite(array).all():
        return torch.from_numpy(array.astype(np.float32))
    if kind == "u" and array.itemsize == 2:
        return torch.from_numpy(array.astype(np.float32) / 65535)
    if kind in "iu" and 0 <= array.min(initial=0) <= array.max(initial=0) <= 255:
        return torch.from_numpy(array.astype(np.uint8))
    raise ValueError(
        f"{what} must be 8-bit, unsigned 16-bit or finite floats, got {array.dtype}. Convert it to float32."
    )


def _visible(paths: Iterable[Path], top: Path) -> list[Path]:
    """Leaves out what Finder, Jupyter and zip tools add."""
    return sorted(p for p in paths if not any(part.startswith((".", "__MACOSX")) for part in p.relative_to(top).parts))


def _read_folder(top: Path, size: int | None) -> dict[str, Split]:
    def subfolders(folder: Path) -> list[Path]:
        return [path for path in _visible(folder.iterdir(), top) if path.is_dir()]

    aliases = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
    named = {aliases.get(path.name.lower(), path.name.lower()): path for path in subfolders(top)}
    # "train" is also a fine name for a class; a split holds further folders.
    has_splits = "train" in named and subfolders(named["train"])
    folders = {split: named[split] for split in SPLITS if split in named} if has_splits else {"train": top}
    classes = [path.name for path in subfolders(folders["train"])]
    splits = {}
    for split, folder in folders.items():
        files = []
        for path in _visible(folder.glob("*/**/*"), top):
            if path.suffix.lower() in IMG_EXTENSIONS and path.is_file():
                name = path.relative_to(folder).parts[0]
                if name not in classes:
                    raise ValueError(f"{folder / name} is not one of the training classes, {classes}. Rename it.")
                files.append((path, classes.index(name)))
        if not files:
            raise ValueError(f"{folder} has no images in class folders. Lay them out as {folder}/<class>/<name>.png.")
        # With "./" in front, no spreadsheet reads a file name as a formula.
        samples = ((_open(path), label, f"./{path.relative_to(top).as_posix()}") for path, label in files)
        splits[split] = _stack(samples, size, top)
    return splits


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise ValueError(f"Cannot read the image {path}: {error}. Replace or remove it.") from error
    assert upright is not None
    return upright


def _read_torchvision(name: str, root: str, download: bool, size: int | None) -> dict[str, Split]:
    splits = {}
    for split, options in zip(("train", "test"), TORCHVISION_SETS[name], strict=False):
        try:
            data = getattr(torchvision.datasets, name)(root, download=download, **options)
        except (RuntimeError, OSError, ValueError, AssertionError) as error:
            raise ValueError(
                f"Cannot read {name} from {root}: {error}. Set --data.root to its folder, or --data.download=true."
            ) from error
        splits[split] = _stack(((image, label, str(row)) for row, (image, label) in enumerate(data)), size, name)
    return splits


def _stack(samples: Iterable[tuple[Image.Image, int, str]], size: int | None, source: object) -> Split:
    images: list[Tensor] = []
    labels, names, total = [], [], 0
    for picture, label, name in samples:
        # Converting a 16-bit scan to "L" or "RGB" would clip it.
        if picture.mode.startswith("I"):
            array = np.asarray(picture).astype(np.float32) / 65535
        else:
            grey = picture.mode in ("1", "L", "LA")
            array = np.asarray(picture if picture.mode == "F" else picture.convert("L" if grey else "RGB"))
        image = _image_array(array[None], name)[0]
        images.append(image if size is None else resize(image, [size, size]))
        if images[-1].shape[1:] != images[0].shape[1:]:
            raise ValueError(f"The images in {source} differ in size, as {name} shows. Set --data.image_size.")
        total += images[-1].nbytes
        _check_bytes(total, source)
        labels.append(int(label))
        names.append(name)
    if len({image.dtype for image in images}) > 1:
        images = [to_dtype(image, torch.float32, scale=True) for image in images]
    channels = max(len(image) for image in images)
    return Split(torch.stack([image.expand(channels, -1, -1) for image in images]), torch.tensor(labels), names)


def _check_bytes(count: int, source: object) -> None:
    if count > MAX_BYTES:
        raise ValueError(
            f"{source} takes over {MAX_BYTES // 2**30} GiB in memory. Use smaller images, or use the callbacks with "
            "a DataModule of your own."
        )
