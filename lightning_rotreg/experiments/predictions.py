"""Write what the command line's predict finds."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import torch
from lightning.pytorch.callbacks import BasePredictionWriter

from lightning_rotreg.callbacks.multi_orientation_tta import MultiOrientationTTA

_MEASURES = ("spread", "entropy", "mutual_information", "agreement")


class PredictionsCSV(BasePredictionWriter):
    """One row per test image, in the run's log folder, with TTA's uncertainty if that is on."""

    def __init__(self) -> None:
        super().__init__("epoch")

    @override
    def write_on_epoch_end(
        self, trainer: Any, pl_module: Any, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        probabilities = torch.cat(list(predictions))
        names = trainer.datamodule.splits["test"].names
        columns: dict[str, list[Any]] = {
            "image": [names[row] for batch in batch_indices[0] for row in batch],
            "predicted": probabilities.argmax(1).tolist(),
            **{f"p{label}": column.tolist() for label, column in enumerate(probabilities.T)},
        }
        for tta in trainer.callbacks:
            if isinstance(tta, MultiOrientationTTA) and tta.options.uncertainty == "softmax":
                columns |= {
                    name: torch.cat([getattr(u, name) for u in tta.uncertainties]).tolist() for name in _MEASURES
                }
        rank = f"_rank{trainer.global_rank}" if trainer.world_size > 1 else ""
        path = Path(trainer.log_dir) / f"predictions{rank}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
        print(f"Wrote {path}")
