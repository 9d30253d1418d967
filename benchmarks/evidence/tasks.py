"""The data, net, budget and arms of each experiment. docs/results.md says what was cut to fit the budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import MNIST

from benchmarks.evidence.arms import rotate_images
from lightning_rotreg.experiments.models import UNet, compact_resnet, lenet, small_net

Splits = dict[str, tuple[Tensor, Tensor]]


def _images(array: np.ndarray | Tensor) -> Tensor:
    images = torch.as_tensor(array).float() / 255
    return images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()


@cache
def npz(name: str, folder: Path) -> Splits:
    with np.load(folder / f"{name}.npz") as arrays:
        kind = "masks" if "train_masks" in arrays else "labels"
        return {
            split: (_images(arrays[f"{split}_images"]), torch.as_tensor(arrays[f"{split}_{kind}"]).long().squeeze(-1))
            for split in ("train", "val", "test")
            if f"{split}_images" in arrays
        }


def _hold_out(train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], used: int | None = None) -> Splits:
    """The last 5,000 training images are the validation set."""
    return {"train": tuple(t[:-5000][:used] for t in train), "val": tuple(t[-5000:] for t in train), "test": test}


def mnist(folder: Path, used: int | None = None) -> Splits:
    train, test = (MNIST(folder, train=flag) for flag in (True, False))
    return _hold_out((_images(train.data), train.targets), (_images(test.data), test.targets), used)


def cifar(folder: Path, used: int | None = None) -> Splits:
    return _hold_out(*npz("cifar10", folder).values(), used)


def six_nine(folder: Path) -> Splits:
    return {
        split: (x[(y == 6) | (y == 9)], (y[(y == 6) | (y == 9)] == 9).long()) for split, (x, y) in mnist(folder).items()
    }


@cache
def rotated_mnist(folder: Path) -> Splits:
    generator = torch.Generator().manual_seed(0)
    return {
        split: (rotate_images(x, 360 * torch.rand(len(x), generator=generator)), y)
        for split, (x, y) in mnist(folder, 12_000).items()
    }


def upright_then_rotated(folder: Path) -> Splits:
    return rotated_mnist(folder) | {"train": mnist(folder, 4_000)["train"]}


def enlarged_ultrasound(folder: Path) -> Splits:
    # ResNet's stride grid is symmetric at 32n + 1 pixels.
    resize = partial(F.interpolate, size=65, mode="bilinear")
    return {split: (resize(x).expand(-1, 3, -1, -1), y) for split, (x, y) in npz("breastmnist", folder).items()}


def pretrained_resnet(channels: int, classes: int) -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)


@dataclass(frozen=True)
class Task:
    data: Callable[[Path], Splits]
    net: Callable[[int, int], nn.Module]
    arms: dict[str, int]  # Seeds per arm.
    epochs: int
    full_epochs: int
    batch_size: int = 32
    lr: float = 0.05
    weight_decay: float = 5e-4
    metric: str = "accuracy"
    shift: int = 0  # Largest random translation in training, in pixels.
    tta: bool = True
    curves: tuple[str, ...] = ()  # Arms that also get the image-and-weight grid.


def _arms(seeds: int, *groups: list[str]) -> dict[str, int]:
    return {arm: seeds for group in groups for arm in group}


def _and_flipped(arms: list[str]) -> list[str]:
    return arms + [f"{arm} flip=1" for arm in arms]


PAPER = [
    "none",
    "input=180",
    "weights=180 method=bilinear",
    "input=180 weights=180 method=bilinear",
    "weights=180",
    "input=180 weights=180",
]
TRIALS = [f"weights=180 {trial}" for trial in ("schedule=warmup", "schedule=half", "schedule=even", "method=polar")]
# Controls that take the gap to input rotation apart.
CAUSES = ["input=180 shared=1", "input=180 freeze=1", "weights=180 freeze=1"]

# Each side of the contest chooses among equally many candidates, on validation data.
_INPUT = _and_flipped(["input=180", "input=180 fill=reflection", "input=30", "input=30 fill=reflection"])
_OURS = _and_flipped(["weights=180", "turns=4", "weights=30", "input=180 weights=180"])
CONTEST = {
    "breast": (_INPUT, _OURS),
    "blood": (_INPUT, _OURS),
    "rotated_mnist": (
        ["input=180", "input=180 resample=bicubic", "input=180 resample=nearest"],
        ["weights=180", "turns=4", "input=180 weights=180"],
    ),
    "pretrained": (_INPUT, _OURS),
    "segmentation": (
        _and_flipped(["input=180", "input=180 fill=reflection"]),
        _and_flipped(["weights=180", "turns=4"]),
    ),
}

W_ORT = ["none", "w_ort=0.01", "w_ort=0.05", "w_ort=0.1"]
ADAM = ["optimizer=adam", *(f"optimizer=adam w_ort={w_ort}" for w_ort in (0.1, 3, 30))]
SWEEP = (10, 30, 90, 180)
_SWEEP = [
    f"{kind}={angle}{more}"
    for angle in SWEEP
    for kind, more in [("input", ""), ("weights", ""), ("weights", " method=bilinear")]
]

_mnist = Task(mnist, lenet, _arms(5, W_ORT) | _arms(3, ADAM), 10, 100, 128, weight_decay=0, shift=2, tta=False)
_cifar = replace(_mnist, data=cifar, net=partial(lenet, size=32), epochs=15, lr=0.02)
_pretrained = Task(
    enlarged_ultrasound,
    pretrained_resnet,
    _arms(3, PAPER, *CONTEST["pretrained"], TRIALS, CAUSES),
    15,
    100,
    lr=0.02,
    metric="balanced accuracy",
)

TASKS = {
    "breast": Task(
        partial(npz, "breastmnist"),
        small_net,
        _arms(5, PAPER, *CONTEST["breast"], TRIALS, CAUSES, ["w_ort=0.1", "weights=180 w_ort=0.1"]),
        80,
        200,
        metric="balanced accuracy",
    ),
    "blood": Task(
        partial(npz, "bccd"), small_net, _arms(5, PAPER, *CONTEST["blood"]), 15, 100, metric="balanced accuracy"
    ),
    "rotated_mnist": Task(
        rotated_mnist,
        partial(small_net, width=32),
        _arms(3, PAPER, *CONTEST["rotated_mnist"], TRIALS, CAUSES[:1], ["weights=180 w_ort=0.1"]),
        60,
        200,
        batch_size=128,
        lr=0.1,
        weight_decay=1e-3,
        curves=("input=180", "input=180 weights=180 method=bilinear", "weights=180", "input=180 weights=180"),
    ),
    "lenet1_mnist": _mnist,
    "lenet1_cifar": _cifar,
    "pretrained": _pretrained,
    "pretrained_long": replace(_pretrained, arms=_arms(3, ["input=180", "weights=180"]), epochs=60, full_epochs=300),
    "segmentation": Task(
        partial(npz, "wbc_segmentation"),
        UNet,
        _arms(3, PAPER[:3], *CONTEST["segmentation"]),
        30,
        300,
        batch_size=8,
        metric="Dice",
    ),
    "unseen_angles": Task(upright_then_rotated, small_net, _arms(3, PAPER[:3], PAPER[4:]), 20, 100),
    "six_nine": Task(six_nine, small_net, {"none": 3}, 2, 10, batch_size=64),
    "upright_cifar": Task(partial(cifar, used=10_000), small_net, _arms(3, ["none"], _SWEEP), 12, 75, batch_size=64),
    **{
        f"{name}_{data}": replace(base, net=net, arms=_arms(2, W_ORT), epochs=epochs)
        for data, base, size in [("mnist", _mnist, 28), ("cifar", _cifar, 32)]
        for name, net, epochs in [
            ("resnet25", compact_resnet, 5),
            ("lenet2", partial(lenet, width=2, size=size), 10),
            ("lenet3.5", partial(lenet, width=3, size=size), 10),
        ]
    },
}
