"""Nudge a layer's most redundant filter towards orthogonality: tensors in, tensors out."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rotreg import checks, screening

# Layers with up to this many filters share one search, since its cost there is per call and not per filter.
_SMALL = 64


def orthogonalize_(weight: Tensor, step: float, *, groups: int = 1, transposed: bool = False) -> Tensor:
    """Shorten the longest projection of one filter on another, in place, and return ``weight``.

    With filters as flat vectors::

        (a, b) = argmax over a ≠ b of |<f_a, f_b>| / ‖f_b‖
        f_a   -= step · (<f_a, f_b> / <f_b, f_b>) · f_b

    >>> orthogonalize_(torch.tensor([[1.0, 0.0], [2.0, 2.0]]), 1.0)
    tensor([[1., 0.],
            [0., 2.]])

    Args:
        weight: A conv's or a Linear's weight.
        step: The learning rate times ``w_ort``. It is capped at 1, which makes the pair orthogonal.
        groups: The conv's groups. Only filters of one group form pairs.
        transposed: Whether ``weight`` is a transposed conv's, with filters on its second dimension.
    """
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        raise TypeError(f"weight must be a float tensor, got {getattr(weight, 'dtype', type(weight).__name__)}.")
    if weight.ndim < 2:
        raise ValueError(f"weight must have filters on one dimension and taps on others, got {tuple(weight.shape)}.")
    step = checks.finite("step", step, minimum=0)
    filters = as_filters(weight, checks.grouping(len(weight), groups), transposed)
    orthogonalize_layers([filters], [step])
    return weight


def as_filters(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """A view of ``weight`` as (group, filter, ...), through which it can be edited."""
    grouped = weight.detach().view(groups, weight.shape[0] // groups, *weight.shape[1:])
    return grouped.transpose(1, 2) if transposed else grouped


def as_vectors(filters: Tensor) -> Tensor:
    """Flatten (group, filter, ...) to (group, filter, tap), in float32 or wider."""
    if not filters.is_contiguous() and filters.ndim > 3 and filters.stride(2) == 1:
        # The order of taps is immaterial, and this one needs no copy under channels_last.
        filters = filters.movedim(2, -1)
    vectors = filters.flatten(2)
    return vectors if vectors.element_size() >= 4 else vectors.float()


class _Pair(NamedTuple):
    length: float
    group: int
    a: int
    b: int
    share: float


def orthogonalize_layers(layers: Sequence[Tensor], steps: Sequence[float]) -> list[float]:
    """Take one step on each of ``layers``, shaped by `as_filters`. Return their longest projections before it."""
    lengths = [0.0] * len(layers)
    batches: dict[object, list[int]] = defaultdict(list)
    for index, filters in enumerate(layers):
        groups, count = filters.shape[:2]
        if count > 1:
            alone = groups > 1 or count > _SMALL
            batches[index if alone else (filters.device, filters.dtype)].append(index)

    # Start every search before reading any, so that a GPU is waited for once.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        searches = [_Search([as_vectors(layers[index]) for index in batch]) for batch in batches.values()]
    for batch, search in zip(batches.values(), searches, strict=True):
        for index, pair in zip(batch, search.pairs(), strict=True):
            lengths[index] = pair.length
            if pair.length > 0 and steps[index] > 0:
                group = layers[index][pair.group]
                group[pair.a].sub_(group[pair.b], alpha=min(steps[index], 1.0) * pair.share)
    return lengths


class _Search:
    """The longest projection in each of several layers that have equally many groups."""

    def __init__(self, layers: list[Tensor]) -> None:
        self.rows = screening.contenders(layers[0]) if len(layers) == 1 else None
        if self.rows is not None:
            layers = [layers[0][:, self.rows]]
        groups, self.count = len(layers[0]), max(layer.shape[1] for layer in layers)
        # Zero padding stands for filters of zero norm, which take no part.
        grams = layers[0].new_zeros(len(layers), groups, self.count, self.count)
        for gram, layer in zip(grams, layers, strict=True):
            gram[:, : layer.shape[1], : layer.shape[1]] = layer @ layer.mT
        squares = grams.diagonal(dim1=2, dim2=3).unsqueeze(2)
        shares = (grams / squares).nan_to_num_(0, 0, 0)
        projections = (shares * squares.sqrt()).abs_().nan_to_num_(0, 0, 0)
        projections.diagonal(dim1=2, dim2=3).zero_()
        self.lengths, self.places = projections.flatten(1).max(1, keepdim=True)
        self.shares = shares.flatten(1).gather(1, self.places)

    def pairs(self) -> list[_Pair]:
        pairs = []
        for (length,), (place,), (share,) in zip(
            self.lengths.tolist(), self.places.tolist(), self.shares.tolist(), strict=True
        ):
            group, place = divmod(place, self.count**2)
            a, b = divmod(place, self.count)
            if self.rows is not None:
                a, b = int(self.rows[a]), int(self.rows[b])
            pairs.append(_Pair(length, group, a, b, share))
        return pairs
