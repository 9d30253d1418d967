"""Notice a head that is no module, such as ``F.linear(features, self.prototypes)``."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_rotreg.ensemble.fast import ops
from lightning_rotreg.ensemble.trees import leaves

# Not sums, by which a step may add a weight penalty to its loss.
_PRODUCTS = frozenset("linear bilinear matmul rmatmul mm bmm addmm einsum tensordot cdist cosine_similarity".split())


class BareHeadWatch(TorchFunctionMode):
    """Tells ``found`` the name of any of ``weights`` that meets other data in a matrix product, while ``active``."""

    def __init__(self, weights: dict[str, Tensor], found: Callable[[str], None]) -> None:
        super().__init__()
        self.found = found
        self.active = False
        # Held strongly, because a weak reference to a parameter stops torch from moving a sharded model.
        self._names = {weight: name for name, weight in weights.items()}
        self._derived = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.active:
            # Vectors are biases and scales, which are neither the weight nor the data.
            given = [leaf for leaf in leaves((args, kwargs)).values() if isinstance(leaf, Tensor) and leaf.ndim > 1]
            names = [self._names.get(tensor) or self._derived.get(tensor) for tensor in given]
            if names and all(names) and isinstance(result, Tensor) and not isinstance(result, Parameter):
                self._derived[result] = names[0]  # The weight transposed or normalized, say.
            elif any(names) and not all(names) and ops.base_name(ops.name_of(func)) in _PRODUCTS:
                self.found(next(filter(None, names)))
        return result
