"""Merge whole outputs: reduce their float tensors, and require all else to be equal."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rotreg.ensemble.reductions import Reducer, Reduction, make_reducer
from lightning_rotreg.ensemble.trees import leaves, map_leaves
from lightning_rotreg.ensemble.uncertainty import Tracker, Votes, attached, class_scores

_REMEDY = "Set target= to the module or method that returns scores, before any argmax, threshold or NMS."


class Merger:
    """Takes the outputs of one call, an orientation at a time.

    Attributes:
        votes: Votes on the first float tensor, read as class scores, if ``count_votes``.
    """

    def __init__(self, reduction: Reduction, uncertainty: str | None, keep_views: bool, count_votes: bool) -> None:
        self.reduction = reduction
        self.uncertainty = uncertainty
        self.keep_views = keep_views
        self.votes = Votes() if count_votes and uncertainty != "regression" else None
        self._output: Any = None
        self._first: dict[str, Any] | None = None
        self._reducers: dict[str, Reducer] = {}
        self._trackers: dict[str, Tracker] = {}
        self._voter: str | None = None

    def add(self, output: Any) -> None:
        parts = leaves(output)
        if self._first is None:
            self._start(output, parts)
        else:
            _require_alike(self._first, parts)
        for path, reducer in self._reducers.items():
            view = parts[path].to(torch.promote_types(parts[path].dtype, torch.float32))
            reducer.add(view)
            if path in self._trackers:
                self._trackers[path].add(view)
            if self.votes is not None and path == self._voter:
                independent = "sigmoid" in (self.reduction, self.uncertainty) or view.ndim < 2 or view.shape[1] == 1
                shift = 0.5 if self.uncertainty == "probabilities" else 0
                self.votes.add(class_scores(view.detach() - shift if shift else view.detach(), independent))

    def result(self) -> Any:
        return map_leaves(self._merged, self._output)

    def _start(self, output: Any, parts: dict[str, Any]) -> None:
        floats = [path for path, leaf in parts.items() if _is_float(leaf)]
        if any(path.endswith("['boxes']") and path.replace("'boxes'", "'scores'") in parts for path in floats):
            # Even lists of one length do not correspond from one orientation to the next.
            raise ValueError(f"The model returns detections, which cannot be averaged. {_REMEDY}")
        self._output, self._first = output, parts
        self._reducers = {path: make_reducer(self.reduction) for path in floats}
        # A scalar, such as a loss returned beside the logits, has no samples to be unsure about.
        per_sample = [path for path in floats if parts[path].ndim and parts[path].numel()]
        if self.uncertainty or self.keep_views:
            self._trackers = {path: Tracker(self.uncertainty, self.keep_views) for path in per_sample}
        self._voter = next(iter(per_sample), None)
        if self._voter is None:
            self.votes = None

    def _merged(self, path: str, leaf: Any) -> Any:
        if path not in self._reducers:
            return leaf
        merged = self._reducers[path].result()
        if merged.is_floating_point():
            merged = merged.to(leaf.dtype)
        if path in self._trackers:
            attached[merged] = self._trackers[path].result()
        return merged


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _require_alike(first: dict[str, Any], other: dict[str, Any]) -> None:
    if first.keys() != other.keys():
        path = min(first.keys() ^ other.keys())
        raise ValueError(f"Cannot average outputs: {path} is there at some orientations only. {_REMEDY}")
    for path, leaf in first.items():
        twin = other[path]
        if type(leaf) is not type(twin):
            problem = f"is a {type(leaf).__name__} at one orientation and a {type(twin).__name__} at another"
        elif isinstance(leaf, Tensor) and leaf.shape != twin.shape:
            problem = f"has shape {tuple(leaf.shape)} at one orientation and {tuple(twin.shape)} at another"
        elif _is_float(leaf) or leaf is twin:
            continue
        else:
            equal: Callable[[Any, Any], bool] = torch.equal if isinstance(leaf, Tensor) else np.array_equal
            if equal(leaf, twin):
                continue
            kind = f"{leaf.dtype} tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
            problem = f"is a {kind} that differs between orientations, and only float tensors have a mean"
        raise ValueError(f"Cannot average outputs: {path} {problem}. {_REMEDY}")
