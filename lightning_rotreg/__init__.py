"""Make a CNN robust to rotation with three PyTorch Lightning callbacks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_rotreg.callbacks.filter_orthogonalization import FilterOrthogonalizationCallback
    from lightning_rotreg.callbacks.multi_orientation_tta import MultiOrientationTTA
    from lightning_rotreg.callbacks.weight_rotation import WeightRotationCallback
    from lightning_rotreg.ensemble.module import OrientationEnsemble
    from lightning_rotreg.ensemble.uncertainty import Uncertainty, uncertainty_of
    from lightning_rotreg.inspection import inspect_model
    from lightning_rotreg.orthogonalization import orthogonalize_
    from lightning_rotreg.patching import rotated
    from lightning_rotreg.rotation import rotate_filters

__version__ = "0.1.0"

__all__ = [
    "FilterOrthogonalizationCallback",
    "MultiOrientationTTA",
    "OrientationEnsemble",
    "Uncertainty",
    "WeightRotationCallback",
    "inspect_model",
    "orthogonalize_",
    "rotate_filters",
    "rotated",
    "uncertainty_of",
]

# Each name is imported on first use, so that the plain PyTorch ones do not load Lightning.
_HOMES = {
    "FilterOrthogonalizationCallback": "callbacks.filter_orthogonalization",
    "MultiOrientationTTA": "callbacks.multi_orientation_tta",
    "OrientationEnsemble": "ensemble.module",
    "Uncertainty": "ensemble.uncertainty",
    "WeightRotationCallback": "callbacks.weight_rotation",
    "inspect_model": "inspection",
    "orthogonalize_": "orthogonalization",
    "rotate_filters": "rotation",
    "rotated": "patching",
    "uncertainty_of": "ensemble.uncertainty",
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
