"""Merge one tensor's views, one view at a time. Only the median and a callable keep them all."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rotreg import checks

Reduction = Literal["mean", "softmax", "sigmoid", "median", "max"] | Callable[[Tensor], Tensor]


class Reducer(ABC):
    @abstractmethod
    def add(self, view: Tensor) -> None: ...

    @abstractmethod
    def result(self) -> Tensor: ...


class _Running(Reducer):
    """Folds each view, as ``enter`` gives it, into one running total."""

    total: Tensor
    count = 0

    def add(self, view: Tensor) -> None:
        term = self.enter(view)
        # The clone guards against a model that writes each output into the same buffer.
        self.total = self.fold(self.total, term) if self.count else term.clone()
        self.count += 1

    def enter(self, view: Tensor) -> Tensor:
        return view

    def fold(self, total: Tensor, term: Tensor) -> Tensor:
        return total + term


class _Mean(_Running):
    def result(self) -> Tensor:
        return self.total / self.count


class _Max(_Running):
    def fold(self, total: Tensor, term: Tensor) -> Tensor:
        return torch.maximum(total, term)

    def result(self) -> Tensor:
        return self.total


class _InLogs(_Running):
    """Sums probabilities as logarithms, so that a confident model's losses stay finite."""

    def fold(self, total: Tensor, term: Tensor) -> Tensor:
        return torch.logaddexp(total, term)


class _Softmax(_InLogs):
    def enter(self, view: Tensor) -> Tensor:
        if view.ndim < 2 or view.shape[1] < 2:
            raise ValueError(
                f"reduction='softmax' needs two or more classes on dimension 1 of every float output, got shape "
                f"{tuple(view.shape)}. Use 'sigmoid' for a single logit, or 'mean'."
            )
        return view.log_softmax(1)

    def result(self) -> Tensor:
        return self.total - math.log(self.count)


class _Sigmoid(_InLogs):
    def enter(self, view: Tensor) -> Tensor:
        return F.logsigmoid(torch.stack([view, -view]))

    def result(self) -> Tensor:
        return self.total[0] - self.total[1]


class Stacked(Reducer):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.views: list[Tensor] = []

    def add(self, view: Tensor) -> None:
        self.views.append(view.clone())

    def result(self) -> Tensor:
        merged = self.function(torch.stack(self.views))
        if not isinstance(merged, Tensor):
            raise TypeError(
                f"A reduction takes the views stacked on dimension 0 and must return one tensor, got "
                f"{type(merged).__name__}. For torch.max or torch.median, return .values."
            )
        return merged


def _median(views: Tensor) -> Tensor:
    # torch.median takes the lower of the two middle values, which would bias every even count downwards.
    ordered = views.sort(0).values
    # Sorting puts NaN last; hand it on rather than hide it.
    return torch.where(
        ordered[-1].isnan(), ordered[-1], (ordered[(len(views) - 1) // 2] + ordered[len(views) // 2]) / 2
    )


_REDUCERS: dict[str, Callable[[], Reducer]] = {
    "mean": _Mean,
    "softmax": _Softmax,
    "sigmoid": _Sigmoid,
    "median": lambda: Stacked(_median),
    "max": _Max,
}


def check_reduction(reduction: Any) -> Any:
    return reduction if callable(reduction) else checks.choice("reduction, unless a callable,", reduction, _REDUCERS)


def make_reducer(reduction: Reduction) -> Reducer:
    return Stacked(reduction) if callable(reduction) else _REDUCERS[reduction]()
