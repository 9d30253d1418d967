"""One look at a model: which convs are rotated, and whether turning its weights is the same as turning its input."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_rotreg import checks
from lightning_rotreg.checks import LAST_TWO, Patterns, Plane
from lightning_rotreg.equivalence import compare_quarter_turns
from lightning_rotreg.layers import find_convs, summarize


@dataclass(frozen=True)
class LayerReport:
    """One conv. ``reason`` says why it is not rotated, and is empty if it is."""

    name: str
    kind: str
    kernel_size: tuple[int, ...]
    rotated: bool
    reason: str


@dataclass(frozen=True, repr=False)
class ModelReport:
    """What `inspect_model` found. It prints as a table.

    Attributes:
        layers: Every conv, in the model's order.
        quarter_turn_error: The largest difference between the outputs for turned weights and for turned input,
            over the largest output. None without an example input.
        cause: The likely reason for that difference, or None where they agree.
    """

    layers: list[LayerReport]
    summary: str
    quarter_turn_error: float | None = None
    cause: str | None = None

    def __repr__(self) -> str:
        rows = [("Layer", "Type", "Kernel", "Rotated")] + [
            (
                layer.name or "(the model)",
                layer.kind,
                "x".join(map(str, layer.kernel_size)),
                "yes" if layer.rotated else f"no: {layer.reason}",
            )
            for layer in self.layers
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += ["", f"Rotated: {self.summary}."]
        if self.quarter_turn_error is not None:
            verdict = f"They differ. Likely cause: {self.cause}." if self.cause else "They agree."
            lines.append(
                f"Quarter turn of the weights against the input: error {self.quarter_turn_error:.1e}. {verdict}"
            )
        return "\n".join(lines)


def inspect_model(
    model: nn.Module,
    example_input: Tensor | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    plane: Plane = LAST_TWO,
) -> ModelReport:
    """List the model's convs. Given a batch of images, also compare a quarter turn of weights with one of input.

    >>> print(inspect_model(nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, (1, 7)))))
    Layer  Type    Kernel  Rotated
    0      Conv2d  3x3     yes
    1      Conv2d  1x7     no: 1x7 kernel is not square
    <BLANKLINE>
    Rotated: 1 of 2 convs (1: 1x7 kernel is not square).
    """
    plane = checks.plane(plane)
    layers = find_convs(model, checks.patterns("include", include), checks.patterns("exclude", exclude), plane)
    reports = [
        LayerReport(
            layer.name, type(layer.module).__name__, _kernel(layer.module), not layer.skipped, layer.skipped or ""
        )
        for layer in layers
    ]
    if example_input is None:
        return ModelReport(reports, summarize(layers))
    if not isinstance(example_input, Tensor) or example_input.ndim not in (4, 5):
        found = tuple(example_input.shape) if isinstance(example_input, Tensor) else type(example_input).__name__
        raise ValueError(f"example_input must be one batch, shaped (N, C, H, W) or (N, C, D, H, W), got {found}.")
    turn_in = plane if example_input.ndim == 5 else LAST_TWO
    return ModelReport(reports, summarize(layers), *compare_quarter_turns(model, example_input, layers, turn_in))


def _kernel(module: nn.Module) -> tuple[int, ...]:
    size: Any = getattr(module, "kernel_size", ())
    return (size, size) if isinstance(size, int) else tuple(size)
