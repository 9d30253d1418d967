"""Rotate convolution filters: tensors in, tensors out."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rotreg import checks
from lightning_rotreg.checks import LAST_TWO, Plane
from lightning_rotreg.matrices import MAX_KERNEL_SIZE, METHODS, Method, rotation_matrix

# From this many weights on, the CPU's conv kernels beat its matrix product at such a thin matrix.
_LARGE = 30_000


def rotate_filters(
    weight: Tensor,
    angle: float,
    *,
    method: Method = "harmonic",
    flip: bool = False,
    plane: Plane = LAST_TWO,
    groups: int = 1,
    transposed: bool = False,
) -> Tensor:
    """Return a conv weight with every kernel turned by ``angle`` degrees. Gradients flow to ``weight``.

    >>> weight = torch.randn(8, 3, 5, 5)
    >>> torch.equal(rotate_filters(weight, 90), torch.rot90(weight, 1, (-2, -1)))
    True

    Args:
        weight: Any float tensor that is square in ``plane``, with filters on its first dimension.
        angle: Degrees, counter-clockwise.
        method: ``"harmonic"`` multiplies each kernel by an orthogonal matrix, which keeps its mean and standard
            deviation. ``"bilinear"`` interpolates, then restores each filter's mean and standard deviation.
        flip: Mirror each kernel along the second axis of ``plane`` before turning it.
        plane: The two axes to turn in.
        groups: The conv's groups. Only ``"bilinear"`` with ``transposed`` needs it, to tell the filters apart.
        transposed: Whether ``weight`` is a transposed conv's, with filters on its second dimension.
    """
    plane = checks.plane(plane)
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        raise TypeError(f"weight must be a float tensor, got {getattr(weight, 'dtype', type(weight).__name__)}.")
    if weight.ndim < -min(plane) or weight.shape[plane[0]] != weight.shape[plane[1]]:
        raise ValueError(f"Only square kernels can be rotated: axes {plane} of {tuple(weight.shape)} must be equal.")
    checks.whole("The kernel size", weight.shape[plane[0]], minimum=1, maximum=MAX_KERNEL_SIZE)
    checks.grouping(len(weight), groups)
    orientation = Orientation(
        checks.finite("angle", angle), checks.choice("method", method, METHODS), checks.switch("flip", flip)
    )
    return orientation.apply(weight, plane, groups, transposed)


class Orientation:
    """One way to turn filters. It builds the matrix for each kernel size once."""

    def __init__(self, angle: float, method: str, flip: bool = False) -> None:
        self.angle = angle
        self.method = method
        self.flip = flip
        self._exact: dict[int, Tensor] = {}
        self._cast: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}

    def prepare(self, size: int) -> Tensor:
        """Build the matrix for one size. Compiled code needs that done beforehand, or it recompiles per angle."""
        if size not in self._exact:
            # An inference tensor could not be saved for a later backward.
            with torch.inference_mode(False):
                self._exact[size] = torch.from_numpy(rotation_matrix(size, self.angle, self.method, self.flip))
        return self._exact[size]

    def apply(self, weight: Tensor, plane: Plane = LAST_TWO, groups: int = 1, transposed: bool = False) -> Tensor:
        compiling = torch.compiler.is_compiling()
        size = weight.shape[plane[0]]
        if size == 1 or (not compiling and self.angle % 90 == 0):
            quarters = 0 if size == 1 else int(self.angle // 90 % 4)
            return torch.rot90(weight.flip(plane[1]) if self.flip else weight, quarters, plane)

        # Each op costs microseconds, which show in a small net's step: so none that does nothing.
        wide = weight if weight.element_size() >= 4 else weight.float()
        moved = wide if plane == LAST_TWO else wide.movedim(plane, LAST_TWO)
        matrix = self.prepare(size).to(wide) if compiling else self._matrix(size, wide.dtype, wide.device)
        with _full_precision(wide.device):
            bilinear = self.method == "bilinear"
            turned = _bilinear(moved, matrix, groups, transposed) if bilinear else _mix_taps(moved, matrix)
        turned = turned if plane == LAST_TWO else turned.movedim(LAST_TWO, plane)
        return turned if wide is weight else turned.to(weight.dtype)

    def _matrix(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        key = (size, dtype, device)
        if key not in self._cast:
            with torch.inference_mode(False):
                self._cast[key] = self.prepare(size).to(device, dtype, non_blocking=True)
        return self._cast[key]


def _mix_taps(weight: Tensor, matrix: Tensor) -> Tensor:
    """Multiply every kernel, over the last two axes, by ``matrix``. A channels_last weight stays so."""
    taps = len(matrix)
    if not torch.compiler.is_compiling():  # A compiler chooses layouts and kernels for itself.
        if weight.ndim == 4 and not weight.is_contiguous() and weight.is_contiguous(memory_format=torch.channels_last):
            rows = weight.permute(0, 2, 3, 1)
            return torch.bmm(matrix.expand(len(rows), -1, -1), rows.flatten(1, 2)).view(rows.shape).permute(0, 3, 1, 2)
        if weight.is_cpu and weight.numel() >= _LARGE and weight.dtype == torch.float32 and weight.ndim > 2:
            # The same product as a 1x1 conv, with each kernel as one pixel of a channels_last image.
            image = weight.reshape(1, len(weight), -1, taps).permute(0, 3, 1, 2)
            return F.conv2d(image, matrix[:, :, None, None]).permute(0, 2, 3, 1).reshape(weight.shape)
    return F.linear(weight.reshape(-1, taps), matrix).view_as(weight)


class _Bilinear(torch.autograd.Function):
    """Interpolate, then give each filter its former mean and standard deviation.

    Autograd would do, but it takes three times as many passes over the weights.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, matrix: Tensor, dims: list[int]) -> Tensor:
        mean, *parts = _Bilinear._parts(weight, matrix, dims)
        ctx.save_for_backward(weight, matrix, *parts)
        ctx.dims = dims
        return (parts[1] * parts[2]).add_(mean)

    @staticmethod
    def _parts(weight: Tensor, matrix: Tensor, dims: list[int]) -> tuple[Tensor, ...]:
        """Each filter's mean; the filter and its interpolation, centred; the scale; one over their norms' product."""
        mean = weight.mean(dims, keepdim=True)
        centred = weight - mean
        turned = _mix_taps(centred, matrix)
        turned.sub_(turned.mean(dims, keepdim=True))
        wanted, found = (torch.linalg.vector_norm(tensor, dim=dims, keepdim=True) for tensor in (centred, turned))
        # A filter that is flat, or that interpolation cancels, has only rounding noise to scale.
        flat = found <= 16 * torch.finfo(weight.dtype).eps * wanted
        wanted, found = wanted.masked_fill(flat, 1), found.masked_fill(flat, 1)
        return mean, centred, turned, wanted / found, ~flat / (wanted * found)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, matrix, centred, turned, scale, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs to know where the parts came from.
            _, centred, turned, scale, inverse = _Bilinear._parts(weight, matrix, ctx.dims)
        mean = gradient.mean(ctx.dims, keepdim=True)
        along = (gradient * turned).sum(ctx.dims, keepdim=True) * inverse
        inner = (gradient - mean).addcmul_(turned, along * scale, value=-1).mul_(scale)
        with _full_precision(weight.device):
            return _mix_taps(inner, matrix.T).addcmul_(centred, along).add_(mean), None, None


def _bilinear(weight: Tensor, matrix: Tensor, groups: int, transposed: bool) -> Tensor:
    filters = weight.unflatten(0, (groups, -1)) if transposed else weight
    kept = (0, 2) if transposed else (0,) if weight.ndim > 2 else ()
    turned: Tensor = _Bilinear.apply(filters, matrix, [dim for dim in range(filters.ndim) if dim not in kept])
    return turned.flatten(0, 1) if transposed else turned


def _full_precision(device: torch.device) -> AbstractContextManager[Any]:
    autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if autocast else nullcontext()
