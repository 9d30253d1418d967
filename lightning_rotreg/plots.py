"""Pictures of what the callbacks do. Each function returns a matplotlib figure; this needs the ``plot`` extra."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as transforms

from lightning_rotreg import checks
from lightning_rotreg.ensemble.module import OrientationEnsemble
from lightning_rotreg.matrices import Method
from lightning_rotreg.patching import rotated
from lightning_rotreg.probing import evaluating
from lightning_rotreg.record import Settings, trained_with
from lightning_rotreg.rotation import rotate_filters

__all__ = [
    "plot_accuracy_by_angle",
    "plot_accuracy_by_orientations",
    "plot_filter_similarity",
    "plot_filters",
    "plot_uncertainty",
]

Loader = Iterable[Sequence[Tensor]]


def plot_accuracy_by_angle(
    models: nn.Module | Mapping[str, nn.Module],
    loader: Loader,
    *,
    angles: Iterable[float] = range(-180, 181, 15),
    rotate: Literal["input", "weights"] = "input",
) -> Figure:
    """Accuracy of one classifier, or of several by name, as the input or the weights turn.

    ``loader`` gives (images, labels). Weights turn by the method, and in the layers, that training used.
    """
    checks.choice("rotate", rotate, ("input", "weights"))
    degrees = checks.angle_list(angles)
    named = models if isinstance(models, Mapping) else {"": models}

    def accuracy(model: nn.Module, angle: float) -> float:
        if rotate == "input":
            bilinear = transforms.InterpolationMode.BILINEAR
            return _accuracy(model, loader, lambda images: transforms.rotate(images, angle, bilinear))
        used = trained_with.get(model, Settings())
        method: Any = used.method
        with rotated(model, angle, method=method, include=used.include, exclude=used.exclude):
            return _accuracy(model, loader)

    figure, axes = _accuracy_axes(f"Rotation of the {rotate} (degrees)")
    lines = [axes.plot(degrees, [accuracy(model, a) for a in degrees], marker=".")[0] for model in named.values()]
    if isinstance(models, Mapping):
        # A pair of dollar signs in a name would be set as maths.
        axes.legend(lines, [str(name).replace("$", r"\$") for name in named])
    return figure


def plot_accuracy_by_orientations(
    model: nn.Module, loader: Loader, *, counts: Sequence[int] = (1, 2, 4, 8, 16), **options: Any
) -> Figure:
    """Accuracy of an `OrientationEnsemble` with ``options``, for each number of orientations."""
    scores = [_accuracy(OrientationEnsemble(model, num_orientations=n, **options), loader) for n in counts]
    figure, axes = _accuracy_axes("Orientations")
    axes.plot(counts, scores, marker="o")
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, [str(count) for count in counts])
    return figure


def plot_filters(
    weight: Tensor, *, angles: Iterable[float] = range(0, 91, 15), method: Method = "harmonic", count: int = 6
) -> Figure:
    """The first ``count`` filters of a Conv2d weight, one per row, across angles.

    Filters on three channels are shown in colour, others by their first channel.
    """
    if not isinstance(weight, Tensor) or weight.ndim != 4:
        raise ValueError("weight must be a 2D conv's weight, shaped (filters, channels, k, k). Pass conv.weight.")
    degrees = checks.angle_list(angles)
    shown = weight.detach()[: checks.whole("count", count, minimum=1)].float().cpu()
    views = torch.stack([rotate_filters(shown, angle, method=method) for angle in degrees], 1)
    views = views if shown.shape[1] == 3 else views[:, :, :1]
    figure = Figure((0.9 * len(degrees), 0.9 * len(shown) + 0.3), layout="constrained")
    grid = figure.subplots(len(shown), len(degrees), squeeze=False)
    for row, kernels in zip(grid, views, strict=True):
        # One scale per row, so that blur shows as a loss of contrast.
        for axes, kernel in zip(row, kernels / kernels.abs().max().clamp_min(1e-30) / 2 + 0.5, strict=True):
            axes.imshow(kernel.permute(1, 2, 0).squeeze(2), cmap="RdBu_r", vmin=0, vmax=1)
            axes.set_axis_off()
    for axes, angle in zip(grid[0], degrees, strict=True):
        axes.set_title(f"{angle:g}°")
    return figure


def plot_filter_similarity(before: Tensor, after: Tensor) -> Figure:
    """The absolute cosine between each two filters of a weight, before and after orthogonalization.

    Filters lie on the first dimension, as in an ungrouped conv or a Linear.
    """
    vectors = [F.normalize(weight.detach().float().cpu().flatten(1)) for weight in (before, after)]
    cosines = [(vector @ vector.T).abs().fill_diagonal_(0) for vector in vectors]
    figure = Figure((8, 3.6), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, title, cosine in zip(panels, ("Before", "After"), cosines, strict=True):
        picture = axes.imshow(cosine, cmap="magma", vmin=0, vmax=max(float(c.max()) for c in cosines))
        axes.set(title=f"{title}: largest {cosine.max():.2f}", xlabel="Filter", ylabel="Filter")
        axes.locator_params(integer=True)
    figure.colorbar(picture, ax=panels, label="|cosine|")
    return figure


def plot_uncertainty(image: Tensor, measure: Tensor, *, label: str = "Uncertainty") -> Figure:
    """An image, (H, W) or (C, H, W), beside itself under one (H, W) measure from an `Uncertainty`."""
    if image.ndim not in (2, 3) or measure.squeeze(0).ndim != 2:
        raise ValueError(
            f"Expected one image (C, H, W) and one map (H, W), got {tuple(image.shape)} and {tuple(measure.shape)}. "
            "Index the batch: images[0], uncertainty.entropy[0]."
        )
    pixels = image.detach().float().cpu().reshape(-1, *image.shape[-2:])
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-30)
    values = measure.detach().float().cpu().squeeze(0)
    figure = Figure((8, 3.6), layout="constrained")
    plain, overlaid = figure.subplots(1, 2)
    extent = (0, pixels.shape[2], pixels.shape[1], 0)
    plain.imshow(pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0], cmap="gray", extent=extent)
    overlaid.imshow(pixels.mean(0), cmap="gray", extent=extent)
    picture = overlaid.imshow(values, cmap="inferno", alpha=0.7, extent=extent)
    figure.colorbar(picture, cax=overlaid.inset_axes((1.03, 0, 0.04, 1))).set_label(label, parse_math=False)
    for axes in (plain, overlaid):
        axes.set_axis_off()
    return figure


def _accuracy_axes(xlabel: str) -> tuple[Figure, Any]:
    figure = Figure((6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel="Accuracy (%)")
    axes.grid(alpha=0.3)
    return figure, axes


def _accuracy(model: nn.Module, loader: Loader, transform: Callable[[Tensor], Tensor] | None = None) -> float:
    device = next(model.parameters()).device
    correct = total = 0
    with evaluating(model):
        for images, labels, *_ in loader:
            scores = model(transform(images.to(device)) if transform else images.to(device))
            if not isinstance(scores, Tensor) or scores.ndim < 2 or scores.shape[1] < 2:
                raise ValueError("Accuracy needs a model that returns one tensor with classes on dimension 1.")
            if transform and scores.ndim > 2:
                raise ValueError("Rotating the input would move it away from its mask. Pass rotate='weights'.")
            predicted = scores.argmax(1)
            correct += int((predicted == labels.to(device).reshape(predicted.shape)).sum())
            total += predicted.numel()
    if not total:
        raise ValueError("The loader gave no batch. It is read once per point, so pass a DataLoader, not a generator.")
    return 100 * correct / total
