"""Train on upright digits with and without the callbacks, and test on rotated ones."""

import logging
import warnings
from pathlib import Path
from typing import Any, override

import lightning.pytorch as pl
from torch.utils.data import DataLoader

from lightning_rotreg import (
    FilterOrthogonalizationCallback,
    MultiOrientationTTA,
    OrientationEnsemble,
    WeightRotationCallback,
)
from lightning_rotreg.experiments.classifier import ImageClassifier
from lightning_rotreg.experiments.digits import digit_sets
from lightning_rotreg.plots import plot_accuracy_by_angle

_ANGLES = [22.5 * step for step in range(-8, 9)]


class _Progress(pl.Callback):
    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        done = trainer.current_epoch + 1
        if done % 5 == 0 or done == trainer.max_epochs:
            print(f"  epoch {done}/{trainer.max_epochs}, loss {trainer.callback_metrics['train_loss']:.3f}", flush=True)


def _trainer(callbacks: list[Any], epochs: int = 1) -> pl.Trainer:
    return pl.Trainer(
        max_epochs=epochs,
        callbacks=[*callbacks, _Progress()],
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )


def run_demo(epochs: int, plot: Path) -> None:
    # Lightning's advice on workers, loggers and hardware is beside the point here.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    train, upright, turned = digit_sets()
    counts = train.tensors[1].bincount().tolist()

    def fit(title: str, callbacks: list[Any]) -> ImageClassifier:
        print(f"Training {title} on {len(train)} upright digits", flush=True)
        pl.seed_everything(0, verbose=False)
        model = ImageClassifier(list(train[0][0].shape), counts)
        _trainer(callbacks, epochs).fit(model, DataLoader(train, 32, shuffle=True))
        return model

    plain = fit("without callbacks", [])
    robust = fit(
        "with weight rotation and orthogonalization", [WeightRotationCallback(), FilterOrthogonalizationCallback()]
    )

    print(f"\nAccuracy on {len(upright)} test digits\n{'':24}{'upright':>9}{'rotated':>9}")
    for name, model, callbacks in [
        ("plain", plain, []),
        ("weight rotation", robust, []),
        ("weight rotation + TTA", robust, [MultiOrientationTTA()]),
    ]:
        results = [_trainer(callbacks).test(model, DataLoader(data, 128), verbose=False) for data in (upright, turned)]
        print(f"{name:24}" + "".join(f"{result[0]['test_accuracy']:9.1%}" for result in results), flush=True)

    models = {"plain": plain, "weight rotation": robust, "weight rotation + TTA": OrientationEnsemble(robust)}
    print("\nMeasuring accuracy against angle", flush=True)
    plot_accuracy_by_angle(models, DataLoader(upright, 128), angles=_ANGLES).savefig(plot, dpi=120)
    print(f"Saved the plot to {plot}")
