"""The ensemble as a plain module, for serving without a Trainer."""

import threading
from collections.abc import Sequence
from os import PathLike
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import nn

from lightning_rotreg.checks import Patterns, Plane
from lightning_rotreg.ensemble.engine import Ensemble, Options
from lightning_rotreg.ensemble.orientations import DEFAULT_COUNT
from lightning_rotreg.ensemble.reductions import Reduction
from lightning_rotreg.ensemble.uncertainty import Reading
from lightning_rotreg.layers import warn_unsupported
from lightning_rotreg.matrices import Method
from lightning_rotreg.record import Settings, load_record, stated, trained_with

# Two calls at once would turn each other's filters.
_locks: "WeakKeyDictionary[nn.Module, threading.RLock]" = WeakKeyDictionary()


class OrientationEnsemble(nn.Module):
    """Wrap ``model`` so that a call returns its merged prediction over many weight rotations.

    The options are those of `MultiOrientationTTA`. The model is shared, not copied, and its convs are patched during
    each call, so calls take turns: give each thread that should run in parallel a copy.

    >>> net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> ensemble = OrientationEnsemble(net, angles=[0, 90, 180, 270]).eval()
    >>> image = torch.randn(1, 1, 9, 9)
    >>> torch.allclose(ensemble(image), ensemble(image.rot90(1, (2, 3))), atol=1e-6)
    True
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        num_orientations: int = DEFAULT_COUNT,
        angles: Sequence[float] | None = None,
        max_angle: float | None = None,
        method: Method | None = None,
        reduction: Reduction = "mean",
        include: Patterns = None,
        exclude: Patterns = None,
        flip: bool | None = None,
        plane: Plane | None = None,
        uncertainty: Reading | None = None,
        keep_views: bool = False,
        fast: bool = True,
    ) -> None:
        super().__init__()
        given = stated(
            angles=angles, max_angle=max_angle, method=method, include=include, exclude=exclude, flip=flip, plane=plane
        )
        self.model = model
        self.training = getattr(model, "training", True)
        options = Options(num_orientations, reduction, uncertainty, keep_views, fast, given)
        self._build(options, trained_with.get(model))

    @classmethod
    def from_checkpoint(
        cls, path: str | PathLike[str], model: nn.Module, *, weights_only: bool = True, **options: Any
    ) -> Self:
        """Wrap ``model`` with the settings in a checkpoint's training record. This does not load the weights."""
        trained_with[model] = load_record(path, weights_only)
        return cls(model, **options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._ensemble.run(self.model, args, kwargs).result()
        with _locks.setdefault(self.model, threading.RLock()):
            if self._parts != list(self.model.modules()):  # A layer was swapped in.
                self._build(self._ensemble.options, self._ensemble.settings)
            return self._ensemble.run(self.model, args, kwargs).result()

    def _build(self, options: Options, trained: Settings | None) -> None:
        self._ensemble = Ensemble(self.model, options, trained, "OrientationEnsemble")
        self._parts = list(self.model.modules())
        warn_unsupported(self._ensemble.layers)

    def __getstate__(self) -> dict[str, Any]:
        # The caches are large, and hold tensors that cannot be pickled.
        return {**super().__getstate__(), "_ensemble": (self._ensemble.options, self._ensemble.settings)}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._build(*state["_ensemble"])
