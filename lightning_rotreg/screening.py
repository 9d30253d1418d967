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
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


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
    # In order of norm, the longer projection of each pair is that of the later filter on the earlier.
    norms, order = norms.sort()
    inverse = norms.reciprocal().nan_to_num_(posinf=0)
    rough = layer[0].bfloat16().index_select(0, order)
    lengths = norms.new_empty(count, count)
    with torch.autocast("cpu", enabled=False):
        for start in range(0, count, _BLOCK):
            block = slice(start, start + _BLOCK)
            lengths[start:, block] = rough[start:] @ rough[block].T
        longest = lengths.tril_(-1).abs_().mul_(inverse).amax(1)

        # The apparent leader's exact length is one that the real leader must reach.
        a = int(longest.argmax())
        b = int(lengths[a].argmax())
        assured = 0.0 if a == b else float(layer[0, order[a]] @ layer[0, order[b]] * inverse[b])
    floors = (abs(assured) - _INPUT_ERROR * norms) / (1 + _OUTPUT_ERROR)
    movers = longest >= floors
    rows: Tensor = order[movers | (lengths[movers] >= floors[movers, None]).any(0)].sort().values
    return rows
