"""Put a rotation on a model's convs, and take it off again."""

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_rotreg import checks
from lightning_rotreg.checks import LAST_TWO, Patterns, Plane
from lightning_rotreg.layers import CONVS, Layer, find_convs, require_rotatable, warn_unsupported
from lightning_rotreg.matrices import METHODS, Method
from lightning_rotreg.rotation import Orientation
from lightning_rotreg.selection import listing

CONV_FUNCTIONS = (torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d)


@contextmanager
def rotated(
    model: nn.Module,
    angle: float,
    *,
    method: Method = "harmonic",
    include: Patterns = None,
    exclude: Patterns = None,
    flip: bool = False,
    plane: Plane = LAST_TWO,
) -> Iterator[nn.Module]:
    """Inside this context, the model's convs use filters turned by ``angle`` degrees. The parameters do not change.

    With activation checkpointing, call ``backward`` inside the context too: it runs the convs again.

    >>> conv, image = nn.Conv2d(1, 4, 3), torch.randn(1, 1, 8, 8)
    >>> with rotated(conv, 90):
    ...     output = conv(image)
    >>> torch.allclose(output, conv(image.rot90(-1, (2, 3))).rot90(1, (2, 3)), atol=1e-6)
    True
    """
    orientation = Orientation(
        checks.finite("angle", angle), checks.choice("method", method, METHODS), checks.switch("flip", flip)
    )
    layers = find_convs(
        model, checks.patterns("include", include), checks.patterns("exclude", exclude), checks.plane(plane)
    )
    require_rotatable(model, layers)
    warn_unsupported(layers)
    with RotatedConvs(layers).at(orientation):
        yield model


class Patch:
    """Stands in for one method of one module, as an instance attribute."""

    original: Callable[..., Any]

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.module = module
        self.method = method
        # torch.compile and DDP leave instance attributes of their own.
        self.shadowed: Callable[..., Any] | None = None

    def install(self) -> None:
        self.shadowed = vars(self.module).get(self.method)
        self.original = getattr(self.module, self.method)
        vars(self.module)[self.method] = self

    def remove(self) -> None:
        if self.shadowed is None:
            vars(self.module).pop(self.method, None)
        else:
            vars(self.module)[self.method] = self.shadowed

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets ``inspect.signature`` see the method's own arguments."""
        return self.original

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or pickle of the module gets the method it would have had without us.
        if self.shadowed is None:
            return getattr, (self.module, self.method)
        return operator.getitem, ((self.shadowed,), 0)


class RotatedConvs:
    """The patches on one model's convs. They outlive each use, because torch.compile guards on their identity."""

    orientation: Orientation

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = list(layers)
        self._patches = [_RotatedForward(layer, self) for layer in layers if not layer.skipped]
        self._sizes = {patch.layer.size for patch in self._patches}
        self._audit: _Audit | None = None
        # Hands out cached rotations while TTA's fast path runs.
        self.supplier: Callable[[Layer, Tensor], Tensor] | None = None

    def prepare(self, orientation: Orientation) -> None:
        for size in self._sizes:
            orientation.prepare(size)

    @contextmanager
    def at(self, orientation: Orientation) -> Iterator[None]:
        self.prepare(orientation)
        self.orientation = orientation
        try:
            for patch in self._patches:
                patch.install()
            yield
        finally:
            for patch in self._patches:
                patch.remove()

    def turn(self, layer: Layer, weight: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and self.supplier is not None:
            return self.supplier(layer, weight)
        return self.orientation.apply(weight, layer.plane, layer.groups, layer.transposed)

    @contextmanager
    def audited(self) -> Iterator[None]:
        """Watch one real pass, and warn of layers whose filters were used in a way that the patches cannot reach."""
        audit = self._audit = _Audit()
        try:
            with audit:
                yield
        finally:
            self._audit = None
        if missed := audit.missed(self.layers):
            warnings.warn(
                f"These layers stay upright, because their weights are not used by a conv call in their own forward: "
                f"{listing(missed)}. Call the module itself, or list it in exclude= to accept that.",
                stacklevel=3,
            )


class _RotatedForward(Patch):
    def __init__(self, layer: Layer, convs: RotatedConvs) -> None:
        super().__init__(layer.module)
        self.layer = layer
        self.convs = convs
        kind: Any = type(layer.module)
        self.stock = any(
            kind.forward is base.forward and kind._conv_forward is base._conv_forward for base in (nn.Conv2d, nn.Conv3d)
        )
        self.inner_convs = [
            _Unwatched(inner, self)
            for inner in layer.module.modules()
            if inner is not layer.module and isinstance(inner, CONVS)
        ]
        self.in_inner_conv = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        conv: Any = self.module
        if self.convs._audit is not None:
            self.convs._audit.called.add(self.layer)
        if self.stock and self.shadowed is None and len(args) == 1 and not kwargs:
            return conv._conv_forward(args[0], self.turn(conv.weight), conv.bias)
        # Subclasses derive their weight in ways of their own, so catch it on its way into the conv.
        try:
            for patch in self.inner_convs:
                patch.install()
            with _TurnWeights(self):
                return self.original(*args, **kwargs)
        finally:
            for patch in self.inner_convs:
                patch.remove()

    def turn(self, weight: Tensor) -> Tensor:
        turned = self.convs.turn(self.layer, weight)
        if self.convs._audit is not None:
            self.convs._audit.turned.add(self.layer)
            self.convs._audit.latest = turned
        return turned


class _Unwatched(Patch):
    """A conv held by another conv has a patch of its own, and must not be turned by its holder's as well."""

    def __init__(self, module: nn.Module, holder: _RotatedForward) -> None:
        super().__init__(module)
        self.holder = holder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, self.holder.in_inner_conv = self.holder.in_inner_conv, True
        try:
            return self.original(*args, **kwargs)
        finally:
            self.holder.in_inner_conv = before


def _weight_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    weight: Tensor = args[1] if len(args) > 1 else kwargs["weight"]
    return weight


class _TurnWeights(TorchFunctionMode):
    def __init__(self, patch: _RotatedForward) -> None:
        super().__init__()
        self.patch = patch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in CONV_FUNCTIONS and not self.patch.in_inner_conv:
            weight, layer = _weight_of(args, kwargs), self.patch.layer
            if weight.shape[layer.plane[0]] == weight.shape[layer.plane[1]] > 1:
                if len(args) > 1:
                    args = (args[0], self.patch.turn(weight), *args[2:])
                else:
                    kwargs = {**kwargs, "weight": self.patch.turn(weight)}
        return func(*args, **kwargs)


class _Audit(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.called: set[Layer] = set()
        self.turned: set[Layer] = set()
        self.latest: Tensor | None = None
        self.upright: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in CONV_FUNCTIONS and (weight := _weight_of(args, kwargs or {})) is not self.latest:
            self.upright[id(weight)] = weight
        return func(*args, **(kwargs or {}))

    def missed(self, layers: Sequence[Layer]) -> list[str]:
        owned = {layer: list(layer.module.parameters()) for layer in layers}
        accepted = {id(parameter) for layer in layers if layer.skipped for parameter in owned[layer]}
        strays = {key: weight for key, weight in self.upright.items() if key not in accepted}
        # A weight that was scaled or masked on its way can only be known by its shape.
        shapes = {weight.shape for weight in strays.values() if not isinstance(weight, nn.Parameter)}
        return [
            layer.name or "the model"
            for layer in layers
            if not layer.skipped
            and (
                layer in self.called - self.turned
                or any(id(parameter) in strays for parameter in owned[layer])
                or (
                    layer not in self.called
                    and any(p.size() in shapes for p in owned[layer] if not nn.parameter.is_lazy(p))
                )
            )
        ]
