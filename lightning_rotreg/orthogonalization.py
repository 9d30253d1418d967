"""Nudge a layer's most redundant filter towards orthogonality: tensors in, tensors out."""

import math
from collections import defaultdict
from collections.abc import Sequence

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
    Orthogonalizer([filters]).step([step])
    return weight


def as_filters(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """A view of ``weight`` as (group, filter, ...), through which it can be edited."""
    grouped = weight.detach().view(groups, weight.shape[0] // groups, *weight.shape[1:])
    return grouped.transpose(1, 2) if transposed else grouped


def _as_vectors(filters: Tensor) -> Tensor:
    """Flatten (group, filter, ...) to (group, filter, tap), in float32 or wider."""
    if not filters.is_contiguous() and filters.ndim > 3 and filters.stride(2) == 1:
        # The order of taps is immaterial, and this one needs no copy under channels_last.
        filters = filters.movedim(2, -1)
    vectors = filters.flatten(2)
    return vectors if vectors.element_size() >= 4 else vectors.float()


class Orthogonalizer:
    """Steps several layers, shaped by `as_filters`. It sets up its views and buffers once, for use in every step."""

    def __init__(self, layers: Sequence[Tensor]) -> None:
        batches: dict[object, dict[int, Tensor]] = defaultdict(dict)
        for index, filters in enumerate(layers):
            groups, count = filters.shape[:2]
            if count > 1:
                batches[index if groups > 1 or count > _SMALL else (filters.device, filters.dtype)][index] = filters
        self._searches = [(list(batch), _Search(list(batch.values()))) for batch in batches.values()]

    def step(self, steps: Sequence[float]) -> list[float]:
        """Take one step on each layer. Return their longest projections before it."""
        # Start every search before reading any, so that a GPU is waited for once.
        for _, search in self._searches:
            search.start()
        lengths = [0.0] * len(steps)
        for indices, search in self._searches:
            for index, length in zip(indices, search.finish([steps[index] for index in indices]), strict=True):
                lengths[index] = length
        return lengths


class _Search:
    """Finds and shortens the longest projection in each of several layers that have equally many groups."""

    def __init__(self, layers: list[Tensor]) -> None:
        self.layers = layers
        self.filters = [layer.unbind() for layer in layers]
        self.vectors = [_as_vectors(layer) for layer in layers]
        # Half precision and transposed convs need a copy, which is out of date by the next step.
        self.copied = [i for i, layer in enumerate(layers) if self.vectors[i].data_ptr() != layer.data_ptr()]
        self.fresh = True
        self.rows: list[int] | None = None
        self.count = 0

    def _allocate(self, layers: list[Tensor]) -> None:
        self.count = max(layer.shape[1] for layer in layers)
        # Zero padding stands for filters of zero norm, which take no part.
        self.grams = layers[0].new_zeros(len(layers), len(layers[0]), self.count, self.count)
        self.diagonal = self.grams.diagonal(dim1=2, dim2=3).unsqueeze(2)
        self.flat = self.grams.flatten(1)
        self.corners = [gram[:, : v.shape[1], : v.shape[1]] for gram, v in zip(self.grams, layers, strict=True)]

    def start(self) -> None:
        for index in () if self.fresh else self.copied:
            self.vectors[index] = _as_vectors(self.layers[index])
        self.fresh = False
        vectors = self.vectors
        rows = screening.contenders(vectors[0]) if len(vectors) == 1 else None
        self.rows = None if rows is None else rows.tolist()
        if rows is not None:
            vectors = [vectors[0].index_select(1, rows)]
        if not self.count or (len(vectors) == 1 and self.count != vectors[0].shape[1]):
            self._allocate(vectors)
        for layer, corner in zip(vectors, self.corners, strict=True):
            torch.bmm(layer, layer.mT, out=corner)  # With out=, autocast leaves it alone.
        inverse = self.diagonal.rsqrt().nan_to_num_(0, 0)
        self.grams.mul_(inverse)
        self.diagonal.zero_()
        self.places = self.flat.abs().max(1, keepdim=True).indices
        self.projections, self.inverse = self.flat.gather(1, self.places), inverse

    def finish(self, steps: list[float]) -> list[float]:
        found = zip(self.places.tolist(), self.projections.tolist(), self.inverse.tolist(), strict=True)
        lengths = []
        for groups, step, ((place,), (projection,), inverse) in zip(self.filters, steps, found, strict=True):
            lengths.append(abs(projection))
            group, place = divmod(place, self.count**2)
            a, b = divmod(place, self.count)
            share = min(step, 1.0) * projection * inverse[group][0][b]
            if share and math.isfinite(share):
                a, b = (a, b) if self.rows is None else (self.rows[a], self.rows[b])
                groups[group][a].sub_(groups[group][b], alpha=share)
        return lengths
