"""Which convs a model has, and which of them can be rotated."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from lightning_rotreg.checks import LAST_TWO, Plane
from lightning_rotreg.matrices import MAX_KERNEL_SIZE
from lightning_rotreg.selection import Member, listing, select

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True, eq=False)
class Layer:
    """One conv. ``skipped`` says why it is not rotated; ``unsupported`` marks the reasons that merit a warning."""

    name: str
    module: nn.Module
    skipped: str | None = None
    unsupported: bool = False
    size: int = 0
    plane: Plane = LAST_TWO
    groups: int = 1
    transposed: bool = False


def find_convs(
    model: nn.Module, include: Sequence[str] | None, exclude: Sequence[str] | None, plane: Plane
) -> list[Layer]:
    """List every conv, and every other module that looks like one."""
    return [
        _describe(member, plane)
        for member in select(model, include, exclude)
        if isinstance(member.module, CONVS) or looks_like_conv(member.module)
    ]


def require_rotatable(model: nn.Module, layers: Sequence[Layer]) -> None:
    if all(layer.skipped for layer in layers):
        found = f"Its convs are skipped: {describe(layers)}." if layers else "It holds no Conv2d or Conv3d module."
        raise ValueError(
            f"{type(model).__name__} has no conv to rotate. {found} Rotation needs a square kernel of 2x2 or more: "
            "check include and exclude, and that the net is a submodule of the model."
        )


def warn_unsupported(layers: Sequence[Layer]) -> None:
    if unsupported := [layer for layer in layers if layer.unsupported]:
        warnings.warn(
            f"{len(unsupported)} layers cannot be rotated and stay upright: {describe(unsupported, limit=200)}. "
            "List them in exclude= to accept that.",
            stacklevel=2,
        )


def summarize(layers: Sequence[Layer]) -> str:
    """Such as "17 of 20 convs (3: 1x1 kernel needs no rotation)"."""
    skipped = Counter(layer.skipped for layer in layers if layer.skipped)
    reasons = "; ".join(f"{count}: {reason}" for reason, count in skipped.items())
    return f"{len(layers) - skipped.total()} of {len(layers)} convs" + (f" ({reasons})" if reasons else "")


def describe(layers: Sequence[Layer], limit: int = 12) -> str:
    return listing([f"{layer.name or 'the model'} ({layer.skipped})" for layer in layers], limit)


def looks_like_conv(module: nn.Module) -> bool:
    """Deformable, scripted, quantized and hand-written convs: they hold filters that we cannot reach."""
    if isinstance(module, ParametrizationList):
        return False
    for name, parameter in module.named_parameters(recurse=False):
        named_like_one = re.search(r"weight|kernel|filt|conv|^w\d*$", name, re.I)
        if named_like_one and not is_lazy(parameter) and parameter.ndim >= 4:
            # A per-channel scale has one long dimension only.
            return max(parameter.shape[-2:]) > 1 and parameter.numel() > max(parameter.shape)
    pointwise = vars(module).get("kernel_size", 1) in (1, (1,), (1, 1), (1, 1, 1))
    wraps_a_conv = any(isinstance(inner, CONVS) for inner in module.children())
    return not pointwise and not wraps_a_conv and "out_channels" in vars(module) and hasattr(module, "weight")


def _describe(member: Member, plane: Plane) -> Layer:
    name, conv = member.name, member.module
    if member.left_out:
        return Layer(name, conv, member.left_out)
    if not isinstance(conv, CONVS):
        return Layer(name, conv, f"{type(conv).__name__} is not a torch.nn conv", unsupported=True)
    kernel = tuple(conv.kernel_size)
    shape = "x".join(map(str, kernel))
    if len(kernel) == 1:
        return Layer(name, conv, "one-dimensional", unsupported=kernel != (1,))
    first, second = plane = plane if len(kernel) == 3 else LAST_TWO
    if kernel[first] == kernel[second] == 1:
        return Layer(name, conv, f"{shape} kernel needs no rotation")
    if kernel[first] != kernel[second]:
        return Layer(name, conv, f"{shape} kernel is not square", unsupported=True)
    if conv.dilation[first] != conv.dilation[second]:
        return Layer(name, conv, f"unequal dilation {tuple(conv.dilation)}", unsupported=True)
    if kernel[first] > MAX_KERNEL_SIZE:
        return Layer(name, conv, f"{shape} kernel is over the limit of {MAX_KERNEL_SIZE}", unsupported=True)
    return Layer(name, conv, size=kernel[first], plane=plane, groups=conv.groups, transposed=conv.transposed)
