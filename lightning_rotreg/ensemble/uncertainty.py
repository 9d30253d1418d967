"""How much the orientations disagree, from running sums over the passes that are made anyway."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_rotreg.ensemble.trees import map_leaves

Reading = Literal["softmax", "sigmoid", "probabilities", "regression"]
READINGS = ("softmax", "sigmoid", "probabilities", "regression")


@dataclass(frozen=True)
class Uncertainty:
    """Disagreement between orientations about one output tensor.

    With classes on dimension 1, each measure has the output's shape without that dimension: one value per sample,
    or per pixel for masks. With ``"sigmoid"`` and ``"regression"`` it has the output's own shape.

    Attributes:
        spread: Standard deviation over orientations of the predicted class's probability, or of the regressed value.
        entropy: Entropy of the mean probabilities, in nats.
        mutual_information: That entropy less the orientations' mean entropy: the part that is due to disagreement.
        agreement: Share of the orientations that vote for the commonest class.
        views: With ``keep_views=True``, each orientation's output, stacked on dimension 0.
    """

    spread: Tensor | None = None
    entropy: Tensor | None = None
    mutual_information: Tensor | None = None
    agreement: Tensor | None = None
    views: Tensor | None = None


# Each entry lives as long as its prediction does.
attached = WeakTensorKeyDictionary()


def uncertainty_of(prediction: Tensor) -> Uncertainty:
    """The `Uncertainty` of a tensor that the model has just returned under TTA or from an `OrientationEnsemble`."""
    if not isinstance(prediction, Tensor) or prediction not in attached:
        raise ValueError(
            "This value has no uncertainty. Give MultiOrientationTTA or OrientationEnsemble uncertainty='softmax' "
            "(or 'sigmoid', 'probabilities', 'regression'), and pass a tensor just as the model returned it. "
            "TTA is on in test and predict, and in validation with validation=True."
        )
    found: Uncertainty = attached[prediction]
    return found


def collect_uncertainty(output: Any) -> Any:
    """``output`` with each float tensor replaced by its `Uncertainty`, on the CPU, and all else by None."""

    def look_up(path: str, leaf: Any) -> Any:
        found = attached.get(leaf) if isinstance(leaf, Tensor) else None
        return map_leaves(lambda _, measure: None if measure is None else measure.cpu(), found)

    return map_leaves(look_up, output)


class Votes:
    """Counts each class's votes. Classes are on dimension 0 of what `add` takes."""

    counts: Tensor
    views = 0

    def add(self, scores: Tensor) -> None:
        # Far quicker than argmax over a leading dimension. Ties vote for each tied class, and share the vote.
        best = (scores == scores.amax(0)).float()
        best = best / best.sum(0).clamp_min(1)
        self.counts = self.counts + best if self.views else best
        self.views += 1

    def agreement(self) -> Tensor:
        return self.counts.amax(0) / self.views


def class_scores(view: Tensor, independent: bool) -> Tensor:
    """Logits with classes on dimension 0. An independent logit is a pair of classes."""
    return torch.stack([torch.zeros_like(view), view]) if independent else view.movedim(1, 0)


class Tracker:
    """Running sums for the `Uncertainty` of one output tensor."""

    mean: Tensor
    squares: Tensor
    entropies: Tensor

    def __init__(self, reading: str | None, keep_views: bool) -> None:
        self.reading = reading
        self.kept: list[Tensor] | None = [] if keep_views else None
        self.votes = Votes()
        self.count = 0

    def add(self, view: Tensor) -> None:
        view = view.detach()
        if self.kept is not None:
            self.kept.append(view.clone())
        if self.reading is None:
            return
        if self.reading != "regression":
            view = self._probabilities(view)
            self.votes.add(view)
            self.entropies = self.entropies + _entropy(view) if self.count else _entropy(view)
        if not self.count:
            self.mean, self.squares = view.clone(), torch.zeros_like(view)
        self.count += 1
        # Welford's update: plain sums of squares would cancel where the orientations nearly agree.
        change = view - self.mean
        self.mean = self.mean + change / self.count
        self.squares = self.squares + change * (view - self.mean)

    def result(self) -> Uncertainty:
        views = None if self.kept is None else torch.stack(self.kept)
        if self.reading is None:
            return Uncertainty(views=views)
        spread = (self.squares / self.count).clamp_min(0).sqrt()
        if self.reading == "regression":
            return Uncertainty(spread, views=views)
        entropy = _entropy(self.mean)
        information = (entropy - self.entropies / self.count).clamp_min(0)
        predicted = self.mean.max(0, keepdim=True).indices
        return Uncertainty(spread.gather(0, predicted)[0], entropy, information, self.votes.agreement(), views)

    def _probabilities(self, view: Tensor) -> Tensor:
        one_class = view.ndim < 2 or view.shape[1] == 1
        if self.reading == "probabilities":
            if not torch.compiler.is_compiling() and not self.count:
                _check_probabilities(view, one_class)
            return torch.stack([1 - view, view]) if one_class else view.movedim(1, 0)
        if self.reading == "softmax" and one_class:
            raise ValueError(
                f"uncertainty='softmax' needs two or more classes on dimension 1, got shape {tuple(view.shape)}. "
                "Use 'sigmoid' for a single logit, or 'regression'."
            )
        return class_scores(view, self.reading == "sigmoid").softmax(0)


def _check_probabilities(view: Tensor, one_class: bool) -> None:
    if ((view < 0) | (view > 1)).any() or (not one_class and ((view.sum(1) - 1).abs() > 0.05).any()):
        raise ValueError(
            "uncertainty='probabilities' needs outputs in [0, 1] that sum to 1 over dimension 1. "
            "For logits, use 'softmax' or 'sigmoid'."
        )


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp_min(1e-30).log()).sum(0)
