"""Measure how far a quarter turn of the weights is from a quarter turn of the input, and find where they part."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rotreg.checks import Plane
from lightning_rotreg.ensemble.trees import leaves
from lightning_rotreg.layers import Layer
from lightning_rotreg.patching import RotatedConvs
from lightning_rotreg.probing import evaluating
from lightning_rotreg.rotation import Orientation


@dataclass
class _Call:
    name: str
    module: nn.Module
    given: Tensor
    returned: Tensor


def compare_quarter_turns(
    model: nn.Module, images: Tensor, layers: Sequence[Layer], plane: Plane
) -> tuple[float, str | None]:
    """The relative error of the output, and its likely cause if it is more than rounding."""
    with evaluating(model), torch.compiler.set_stance("force_eager"):
        with RotatedConvs(layers).at(Orientation(90, "harmonic")), _recording(model) as by_weights:
            first = model(images.clone())
        try:
            with _recording(model) as by_input:
                second = model(images.rot90(-1, plane))
        except (RuntimeError, AssertionError, ValueError):
            return math.inf, "the model takes only this input shape, so it cannot be given the turned image"
    # A GPU's default conv precision, TF32, is that of float16.
    rough = images.is_cuda or images.element_size() < 4
    tolerance = 2e-2 if rough else 1e-3 if images.element_size() == 4 else 1e-8
    distance = partial(_distance, plane=plane)
    others = leaves(second)
    errors = [distance(a, others.get(path)) for path, a in leaves(first).items() if _is_float(a)]
    if not errors:
        raise ValueError("The model returned no float tensor to compare. Pass the module that returns the scores.")
    if max(errors) <= tolerance:
        return max(errors), None
    return max(errors), _cause(model, by_weights, by_input, layers, lambda a, b: distance(a, b) > tolerance)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


@contextmanager
def _recording(model: nn.Module) -> Iterator[list[_Call]]:
    """Collects the first input and the output of each module, in the order in which they return."""
    calls: list[_Call] = []
    inputs: list[Tensor | None] = []

    def before(module: nn.Module, args: Any) -> None:
        inputs.append(args[0].clone() if args and _is_float(args[0]) else None)

    def after(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if (given := inputs.pop()) is not None and _is_float(output):
            calls.append(_Call(name or "the model", module, given, output.clone()))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule) and ".parametrizations." not in f".{name}.":
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(partial(after, name)))
        yield calls


def _distance(by_weights: Tensor, by_input: Any, plane: Plane) -> float:
    """The smallest relative error over the ways in which a tensor may hold a feature map."""
    if not isinstance(by_input, Tensor):
        return math.inf
    options = [by_input]
    if by_input.ndim >= 3:
        options.append(by_input.rot90(1, plane))
    if by_input.ndim >= 4:  # Channels last, as in ConvNeXt.
        options.append(by_input.rot90(1, (plane[0] - 1, plane[1] - 1)))
    gaps = [float((by_weights - option).abs().max()) for option in options if option.shape == by_weights.shape]
    return min(gaps, default=math.inf) / max(float(by_weights.abs().max()), 1e-30)


def _cause(
    model: nn.Module,
    by_weights: list[_Call],
    by_input: list[_Call],
    layers: Sequence[Layer],
    differ: Callable[[Tensor, Tensor], bool],
) -> str:
    upright = {layer.module: layer.skipped for layer in layers if layer.skipped and "needs no" not in layer.skipped}
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    position = next((name for name in names if re.search(r"pos(ition)?_?(emb|enc|bias)|rel_pos", name)), None)
    for call, twin in zip(by_weights, by_input, strict=False):
        if not differ(call.returned, twin.returned):
            continue
        name, module = call.name, call.module
        parted_before = differ(call.given, twin.given)
        stride = getattr(module, "stride", None) or 1
        if not parted_before and module in upright:
            return f"{name} is not rotated ({upright[module]})"
        if not parted_before and max(stride if isinstance(stride, Sequence) else [stride]) > 1:
            size = "x".join(map(str, call.given.shape[2:]))
            return f"the stride grid of {name} is not symmetric on its {size} input; try another image size"
        if position:
            return f"the position embedding {position} does not turn with the weights"
        if call.returned.ndim == 2 and (call.given.ndim > 2 or isinstance(module, nn.Linear | nn.Dropout)):
            return f"the flatten head at {name} ties each weight to a place; global pooling would not"
        return f"an operation {'just before' if parted_before else 'in'} {name} depends on position or direction"
    return "an operation outside any module depends on position or direction, such as a flatten"
