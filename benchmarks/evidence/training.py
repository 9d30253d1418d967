"""Train one arm of one task with one seed, through the public callbacks."""

import math
from collections.abc import Iterator

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.evidence.arms import Arm, rotate_images
from benchmarks.evidence.tasks import Task

IGNORED = -100


class Batches:
    """Batches of tensors that are already on the device. A DataLoader would take longer than these nets do."""

    def __init__(self, tensors: tuple[Tensor, ...], size: int, seed: int | None = None) -> None:
        self.tensors, self.size = tensors, size
        # Its own generator gives every arm of a seed the same order.
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __len__(self) -> int:
        return (math.ceil if self.generator is None else math.floor)(len(self.tensors[0]) / self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        count = len(self.tensors[0])
        order = torch.arange(count) if self.generator is None else torch.randperm(count, generator=self.generator)
        for rows in order.to(self.tensors[0].device).split(self.size)[: len(self)]:
            yield tuple(tensor[rows] for tensor in self.tensors)


class Learner(pl.LightningModule):
    def __init__(self, task: Task, arm: Arm, images: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.task, self.arm = task, arm
        counts = labels.flatten().bincount()
        self.net = task.net(images.shape[1], len(counts)).to(memory_format=torch.channels_last)
        balanced = task.metric == "balanced accuracy"
        self.register_buffer("class_weights", counts.sum() / counts / len(counts) if balanced else None)
        self.register_buffer("mean", images.mean())
        self.register_buffer("std", images.std())

    def forward(self, images: Tensor) -> Tensor:
        return self.net((images - self.mean) / self.std)

    def on_train_epoch_start(self) -> None:
        if self.arm.freeze and self.current_epoch >= 0.75 * self.trainer.max_epochs:
            for part in self.modules():
                if isinstance(part, nn.BatchNorm2d):
                    part.eval()

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = self._augment(*batch)
        return F.cross_entropy(self(images), labels, self.class_weights, ignore_index=IGNORED)

    def predict_step(self, batch: tuple[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0])

    def configure_optimizers(self):
        task = self.task
        if self.arm.optimizer == "adam":
            optimizer, peak = torch.optim.AdamW(self.parameters(), weight_decay=task.weight_decay), 2e-3
        else:
            optimizer = torch.optim.SGD(self.parameters(), task.lr, momentum=0.9, weight_decay=task.weight_decay)
            peak = task.lr
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, steps, pct_start=0.15, cycle_momentum=False)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def _augment(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        arm, masks = self.arm, labels.ndim > 1
        if shift := self.task.shift:
            top, left = torch.randint(2 * shift + 1, (2,)).tolist()
            images = F.pad(images, (left, 2 * shift - left, top, 2 * shift - top))[..., shift:-shift, shift:-shift]
        if arm.flip and not arm.rotates_weights:
            chosen = torch.rand(len(images), 1, 1, device=self.device) < 0.5
            images = torch.where(chosen[:, None], images.flip(-1), images)
            labels = torch.where(chosen, labels.flip(-1), labels) if masks else labels
        if arm.input:
            degrees = (2 * torch.rand(1 if arm.shared else len(images), device=self.device) - 1) * arm.input
            images = rotate_images(images, degrees, arm.fill, arm.resample)
            if masks:
                # Corners that come from outside the image have no label.
                labels = rotate_images(labels[:, None] + 1.0, degrees, arm.fill, "nearest")[:, 0].long() - 1
                labels = labels.masked_fill(labels < 0, IGNORED)
        return images, labels


class _Projections(pl.Callback):
    """Keeps each layer's longest projection at the end of each epoch."""

    def __init__(self) -> None:
        self.curves: dict[str, list[float]] = {}

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Learner) -> None:
        convs = [part for part in module.modules() if isinstance(part, nn.Conv2d)]
        for number, conv in enumerate(convs, 1):
            filters = conv.weight.detach().flatten(1)
            projections = (filters @ filters.T / filters.norm(dim=1)).abs().fill_diagonal_(0)
            self.curves.setdefault(str(number), []).append(round(projections.max().item(), 3))


def quiet_trainer(device: str, callbacks: list, **options) -> pl.Trainer:
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(accelerator=device, devices=1, callbacks=callbacks, **off, **options)


def train(
    task: Task, arm: Arm, seed: int, data: tuple[Tensor, Tensor], epochs: int, device: str
) -> tuple[Learner, dict]:
    pl.seed_everything(seed, verbose=False)
    model = Learner(task, arm, *data)
    batches = Batches(data, task.batch_size, seed)
    projections = _Projections()
    callbacks = arm.callbacks(epochs * len(batches)) + ([] if task.tta else [projections])
    quiet_trainer(device, callbacks, max_epochs=epochs).fit(model, batches)
    return model, {"longest_projection": projections.curves} if projections.curves else {}
