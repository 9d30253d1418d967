"""The training callbacks against a plain step and against per-sample input rotation, through Trainer.fit."""

from collections.abc import Iterator
from functools import partial

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

from benchmarks.evidence.training import quiet_trainer
from benchmarks.speed.harness import build, race
from lightning_rotreg import FilterOrthogonalizationCallback, WeightRotationCallback

# Net, side in pixels, batch size, steps.
CASES = [
    ("LeNet 1.0", 28, 32, 200),
    ("LeNet 1.0", 28, 120, 80),
    ("compact ResNet", 32, 32, 50),
    ("ResNet-18", 64, 1, 20),
    ("ResNet-18", 64, 32, 12),
    ("ResNet-18", 224, 32, 2),
    ("MobileNetV2", 224, 8, 3),
    ("U-Net", 224, 4, 3),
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


def fit(net: nn.Module, images: Tensor, steps: int, device: str, callback=None, augment: bool = False) -> None:
    trainer = quiet_trainer(device, [callback()] if callback else [], max_epochs=1)
    trainer.fit(Learner(net, augment), iter([images] * steps))


def measure(device: str, repeats: int) -> Iterator[dict]:
    for name, side, size, steps in CASES:
        steps = 30 if device == "cuda" else steps
        run = partial(fit, build(name), torch.rand(size, 3, side, side), device=device)
        run(1)
        contenders = {
            "plain": partial(run, steps),
            "rotation": partial(run, steps, callback=WeightRotationCallback),
            "rotation, bilinear": partial(run, steps, callback=partial(WeightRotationCallback, method="bilinear")),
            "orthogonalization": partial(run, steps, callback=FilterOrthogonalizationCallback),
            "RandomRotation": partial(run, steps, augment=True),
        }
        # The differences are a few percent, so these need more repeats than TTA.
        for contender, timing in race(contenders, 2 * repeats + 1, device).items():
            yield {"net": name, "pixels": side, "batch": size, "batches": steps, "contender": contender} | timing
