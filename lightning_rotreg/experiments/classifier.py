"""The command line's LightningModule. It knows nothing of the callbacks."""

from typing import Any, override

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix

from lightning_rotreg import checks
from lightning_rotreg.experiments.models import build_net

Batch = tuple[Tensor, Tensor]


class ImageClassifier(pl.LightningModule):
    """An image classifier, trained by SGD with momentum on a one-cycle schedule.

    Args:
        image_shape: Channels, height and width.
        class_counts: How many training images each class has.
        net: small, lenet1, lenet2, lenet3.5, compact_resnet, or a torchvision classifier such as resnet18.
        lr: The highest learning rate.
        weight_decay: SGD's weight decay.
        class_weights: Weight the loss so that every class counts equally.
    """

    loss_weights: Tensor

    def __init__(
        self,
        image_shape: list[int],
        class_counts: list[int],
        net: str = "small",
        lr: float = 0.05,
        weight_decay: float = 5e-4,
        class_weights: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = checks.finite("lr", lr, minimum=0)
        self.weight_decay = checks.finite("weight_decay", weight_decay, minimum=0)
        classes = len(class_counts)
        self.net = build_net(net, image_shape, classes)
        counts = torch.tensor(class_counts).clamp_min(1)
        weights = counts.sum() / counts / classes if class_weights else torch.ones(classes)
        self.register_buffer("loss_weights", weights, persistent=False)
        metrics = MetricCollection(
            {
                "accuracy": MulticlassAccuracy(classes, average="micro"),
                "balanced_accuracy": _BalancedAccuracy(classes),
            }
        )
        self.val_metrics, self.test_metrics = metrics.clone("val_"), metrics.clone("test_")

    @override
    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net(images)
        return logits

    @override
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1], self.loss_weights)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch, "val", self.val_metrics)

    @override
    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch, "test", self.test_metrics)

    @override
    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        probabilities: Tensor = self(batch[0]).float().softmax(1)
        return probabilities

    @override
    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=self.weight_decay)
        steps = checks.whole("The number of training steps", self.trainer.estimated_stepping_batches, minimum=1)

        def one_cycle(step: int) -> float:
            # A function of this run's length, so that a resume with more epochs goes on learning.
            return max(min((step + 1) / (0.15 * steps), (steps - step) / (0.85 * steps), 1), 0)

        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, one_cycle), "interval": "step"}]

    def _evaluate(self, batch: Batch, stage: str, metrics: MetricCollection) -> None:
        logits = self(batch[0])
        metrics.update(logits, batch[1])
        self.log(f"{stage}_loss", F.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log_dict(metrics, prog_bar=True)


class _BalancedAccuracy(MulticlassConfusionMatrix):
    """Mean recall over the classes that occur. The macro average would count an absent class as 0 once predicted."""

    @override
    def compute(self) -> Tensor:
        confusion = super().compute()
        return (confusion.diag() / confusion.sum(1)).nanmean()
