"""Orthogonalization's fast path: rule out most filters of a wide layer in bfloat16, by a bound that cannot miss."""

from functools import cache

import torch
from torch import Tensor

# Below this many multiplications, the exact Gram matrix costs no more than screening it.
_WORTHWHILE = 2**24
_BLOCK = 128
# Two inputs and the output are each rounded by at most 2**-8; the sums are in float32.
_INPUT_ERROR = 2**-7 * 1.05
_OUTPUT_ERROR = 2**-8 * 1.05


@cache
def _cpu_has_bfloat16() -> bool:
    # Without these instructions, bfloat16 products are emulated, and slower than exact ones.
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)


def contenders(layer: Tensor) -> Tensor | None:
    """The filters of a (1, filter, tap) layer that could be in its most redundant pair, or None for all of them."""
    groups, count, taps = layer.shape
    suitable = groups == 1 and layer.is_cpu and layer.dtype == torch.float32
    if not (suitable and count * count * taps >= _WORTHWHILE and _cpu_has_bfloat16()):
        return None
    norms = torch.linalg.vector_norm(layer[0], dim=1)
    # bfloat16 products flush tiny values to zero, which the bound does not cover.
    usable = (norms > 1e-12) & (norms < 1e12)
    if not (usable | (norms == 0)).all():
        return None
    inverse = norms.reciprocal().nan_to_num_(posinf=0)

    rough = layer[0].bfloat16()
    gram = torch.zeros(count, count)
    for start in range(0, count, _BLOCK):
        gram[start : start + _BLOCK, start:] = rough[start : start + _BLOCK] @ rough[start:].T
    gram.abs_().fill_diagonal_(0)

    # Only one triangle is filled, so each entry is read both ways: row on column, and column on row.
    as_a = torch.maximum((gram * inverse).amax(1), gram.mul(inverse[:, None]).amax(0))
    slack = _INPUT_ERROR * norms
    assured = (as_a * (1 - _OUTPUT_ERROR) - slack).max()
    (movers,) = (as_a * (1 + _OUTPUT_ERROR) + slack >= assured).nonzero(as_tuple=True)
    projections = torch.maximum(gram[movers], gram[:, movers].T) * inverse
    rows = (projections * (1 + _OUTPUT_ERROR) + slack[movers, None] >= assured).any(0)
    rows[movers] = True
    return rows.nonzero()[:, 0]
