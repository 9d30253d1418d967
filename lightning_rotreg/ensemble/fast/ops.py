"""What the fast path knows about torch's functions. A function that is not listed here is never replayed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# These tell Python nothing that depends on the orientation.
METADATA = frozenset(
    "shape size dim ndim ndimension numel dtype device layout __len__ requires_grad is_floating_point is_complex "
    "is_cuda is_cpu is_meta is_nested is_sparse is_quantized is_contiguous".split()
)

# Each maps every element, or every image of a batch, on its own, given the conditions in `keeps_samples_apart`.
ACTIVATIONS = frozenset(
    "relu relu6 leaky_relu hardtanh hardswish hardsigmoid silu gelu elu selu celu mish sigmoid tanh softplus "
    "clamp clamp_min clamp_max abs neg exp sqrt rsqrt square".split()
)
ARITHMETIC = frozenset("add sub mul div truediv pow radd rsub rmul rtruediv rdiv maximum minimum".split())
PER_IMAGE = frozenset(
    "conv2d conv_transpose2d batch_norm group_norm instance_norm prelu max_pool2d avg_pool2d adaptive_avg_pool2d "
    "adaptive_max_pool2d interpolate pixel_shuffle pixel_unshuffle channel_shuffle".split()
)
# Their results have storage of their own.
FRESH = ACTIVATIONS | ARITHMETIC | (PER_IMAGE - {"interpolate"}) | {"conv3d", "conv_transpose3d", "cat", "linear"}

_REPLAYABLE = FRESH | frozenset(
    "interpolate concat stack pad view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute "
    "transpose movedim contiguous clone detach expand expand_as repeat chunk split unbind narrow getitem roll flip "
    "to type_as float mean sum amax amin var std var_mean norm linalg_vector_norm normalize layer_norm rms_norm "
    "softmax log_softmax "
    "matmul bmm einsum addcmul scaled_dot_product_attention conv1d max_pool3d avg_pool3d adaptive_avg_pool3d "
    "dropout dropout1d dropout2d dropout3d alpha_dropout".split()
)
_RANDOM = ("rand", "bernoulli", "normal_", "uniform", "multinomial", "poisson", "exponential", "gumbel", "rrelu")
_AUGMENTED = {f"__i{name}__": name for name in "add sub mul truediv div pow floordiv mod and or xor matmul".split()}


def item_of(parts: Sequence[Tensor], index: int) -> Tensor:
    return parts[index]


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    # A property of Tensor arrives as its descriptor's __get__.
    return function.__self__.__name__ if name == "__get__" else name


def base_name(name: str) -> str:
    """One name for add, add_, __add__ and __iadd__."""
    return _AUGMENTED.get(name) or name.strip("_")


def edits_in_place(name: str, args: Any, kwargs: Any) -> bool:
    trailing = name.endswith("_") and not name.endswith("__")
    flagged = bool(kwargs.get("inplace")) or kwargs.get("out") is not None
    return trailing or flagged or name in _AUGMENTED or name in ("__setitem__", "__set__")


def is_stateful(name: str, args: Any, kwargs: Any) -> bool:
    """Whether running it again would give another result, or change the model."""
    # torch.nn.functional hands these flags on by keyword; anything else counts as stateful.
    if "dropout" in name:
        return bool(kwargs.get("training", True)) and kwargs.get("p") != 0
    if name == "batch_norm":  # Weight standardization calls it in training mode, without running statistics.
        return bool(kwargs.get("training", True)) and not (len(args) == 3 and args[1] is None)
    if name == "instance_norm":
        return bool(kwargs.get("use_input_stats", True)) and kwargs.get("running_mean") is not None
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return name == "normal" or name.startswith(_RANDOM)


def is_replayable(function: Any, name: str, args: Any, kwargs: Any) -> bool:
    # Operators registered by other packages, and users' overridable functions, can have any name.
    home = getattr(function, "__module__", None) or "torch"
    if base_name(name) not in _REPLAYABLE or not home.startswith("torch") or home.startswith(("torch._ops", "torchv")):
        return False
    if name == "__getitem__":
        # A mask would make the shape depend on the orientation.
        return not any(isinstance(index, Tensor | list) for index in (args[1] if type(args[1]) is tuple else args[1:]))
    if name == "batch_norm":
        return not kwargs.get("training", True)
    if name == "view":
        return not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return kwargs.get("out") is None
