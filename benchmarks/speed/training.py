"""The training callbacks against a plain step and against per-sample input rotation, through Trainer.fit."""

from collections.abc import Iterator
from functools import partial

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

from benchmarks.evidence.training import quiet_trainer
from benchmarks.speed.harness import build, hand_over, relay
from lightning_rotreg import FilterOrthogonalizationCallback, WeightRotationCallback

# Net, side in pixels, batch size, turns, steps per turn.
CASES = [
    ("LeNet 1.0", 28, 32, 60, 6),
    ("LeNet 1.0", 28, 120, 60, 3),
    ("compact ResNet", 32, 32, 50, 2),
    ("ResNet-18", 64, 1, 30, 1),
    ("ResNet-18", 64, 32, 30, 1),
    ("ResNet-18", 224, 32, 5, 1),
    ("MobileNetV2", 224, 8, 8, 1),
    ("U-Net", 224, 4, 8, 1),
]


class Learner(pl.LightningModule):
    def __init__(self, net: nn.Module, augment: bool) -> None:
        super().__init__()
        self.net = net
        self.rotation = v2.RandomRotation(180) if augment else None

    def training_step(self, images: Tensor) -> Tensor:
        if self.rotation is not None:
            images = torch.stack([self.rotation(image) for image in images])
        logits = self.net(images)
        return F.cross_entropy(logits, torch.randint_like(logits[:, 0], logits.shape[1], dtype=torch.long))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3, momentum=0.9)


def fit(
    net: nn.Module, images: Tensor, steps: int, device: str, turns: int, callback=None, augment: bool = False
) -> None:
    def batches() -> Iterator[Tensor]:
        for _ in range(turns):
            hand_over()
            yield from [images] * steps

    quiet_trainer(device, [callback()] if callback else [], max_epochs=1).fit(Learner(net, augment), batches())


def measure(device: str, repeats: int) -> Iterator[dict]:
    options = {
        "plain": {},
        "rotation": {"callback": WeightRotationCallback},
        "rotation, bilinear": {"callback": partial(WeightRotationCallback, method="bilinear")},
        "orthogonalization": {"callback": FilterOrthogonalizationCallback},
        "RandomRotation": {"augment": True},
    }
    for name, side, size, turns, steps in CASES:
        turns, steps = (10, 4) if device == "cuda" else (turns, steps)
        images = torch.rand(size, 3, side, side)
        contenders = {key: partial(fit, build(name), images, steps, device, **given) for key, given in options.items()}
        case = {"net": name, "pixels": side, "batch": size, "batches": turns * steps}
        for contender, timing in relay(contenders, turns, repeats, device).items():
            yield case | {"contender": contender} | timing
