"""Notice when orientations disagree as they do for a model that was not trained with rotation."""

import warnings

import torch
from torch import Tensor

from lightning_rotreg.ensemble.uncertainty import Votes

# docs/results.md has the measurements behind this threshold.
_LOW_KAPPA = 0.4
_FEWEST_SAMPLES = 30


class AgreementMonitor:
    """Sums up the votes of one test run."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, int]] = []
        self._classes: Tensor | None = None
        self._matches = torch.zeros(())
        self._items = 0

    def add(self, votes: Votes | None) -> None:
        if votes is None:
            return
        agreement = votes.agreement()
        self._pending.append((agreement.mean(), len(agreement)))
        shares = votes.counts.flatten(1) / votes.views
        if votes.views > 1 and (self._classes is None or len(self._classes) == len(shares)):
            self._classes = shares.sum(1) if self._classes is None else self._classes + shares.sum(1)
            # The chance that two different orientations vote alike.
            self._matches = self._matches + ((shares.square().sum(0) * votes.views - 1) / (votes.views - 1)).sum()
            self._items += shares.shape[1]

    def take(self) -> list[tuple[Tensor, int]]:
        """Mean agreement and batch size of each call since the last `take`."""
        pending, self._pending = self._pending, []
        return pending

    def kappa(self) -> float | None:
        """Fleiss' kappa between orientations: 1 for full agreement, 0 for what the classes' frequencies give."""
        if self._classes is None or self._items < _FEWEST_SAMPLES:
            return None
        chance = float((self._classes / self._items).square().sum())
        # With one class predicted nearly everywhere, there is too little to disagree on.
        return (float(self._matches) / self._items - chance) / (1 - chance) if chance < 0.95 else None

    def warn_if_low(self) -> None:
        kappa = self.kappa()
        if kappa is not None and kappa < _LOW_KAPPA:
            warnings.warn(
                f"The orientations disagree about the class (kappa {kappa:.2f}), as they do for a model that was not "
                "trained with rotation, or not for long enough. TTA may then lower accuracy: compare it with the "
                "upright model on validation data. Train with WeightRotationCallback, and test with the same "
                "max_angle and method. If the output is not class scores, pass uncertainty='regression'.",
                stacklevel=2,
            )
