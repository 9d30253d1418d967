"""The training record: how a model's filters were rotated in training, so that evaluation can do the same."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from os import PathLike
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from lightning_rotreg import checks
from lightning_rotreg.checks import LAST_TWO, Plane
from lightning_rotreg.matrices import METHODS

CHECKPOINT_KEY = "lightning_rotreg"
FORMAT = 1


@dataclass
class Settings:
    """Which orientations, by which method, on which layers. ``angles``, where given, replaces ``max_angle``."""

    max_angle: float = 180.0
    angles: tuple[float, ...] | None = None
    flip: bool = False
    method: str = "harmonic"
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    plane: Plane = LAST_TWO

    def __post_init__(self) -> None:
        self.max_angle = min(checks.finite("max_angle", self.max_angle, minimum=0), 180.0)
        self.angles = None if self.angles is None else checks.angle_list(self.angles)
        self.flip = checks.switch("flip", self.flip)
        self.method = checks.choice("method", self.method, METHODS)
        self.include = checks.patterns("include", self.include)
        self.exclude = checks.patterns("exclude", self.exclude)
        self.plane = checks.plane(self.plane)


def stated(**options: Any) -> dict[str, Any]:
    """Check the settings that a user gave, and drop those left at None."""
    given = {name: value for name, value in options.items() if value is not None}
    if "angles" in given and "max_angle" in given:
        raise ValueError("angles lists the orientations outright, so max_angle has no use beside it. Give one of them.")
    settings = Settings(**given)
    return {name: getattr(settings, name) for name in given}


# Beside the models and not on them, so that no copy, pickle or state_dict holds a trace of us.
trained_with: WeakKeyDictionary[nn.Module, Settings] = WeakKeyDictionary()


def write_record(checkpoint: dict[str, Any], settings: Settings, seed: int, batches: int) -> None:
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(settings).items()}
    checkpoint[CHECKPOINT_KEY] = {"format": FORMAT, **plain, "seed": seed, "batches": batches}


def read_record(checkpoint: Mapping[str, Any]) -> Settings | None:
    record = checkpoint.get(CHECKPOINT_KEY)
    if record is None:
        return None
    if isinstance(record, Mapping) and record.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"This checkpoint's training record has format {record['format']!r}, and this lightning_rotreg reads "
            f"format {FORMAT}. Upgrade lightning_rotreg."
        )
    try:
        for counter in ("seed", "batches"):
            checks.finite(counter, record[counter])
        return Settings(**{field.name: record[field.name] for field in fields(Settings)})
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"This checkpoint's training record is damaged ({error!r}). Delete its {CHECKPOINT_KEY!r} entry, "
            "and state max_angle and method yourself."
        ) from error


def load_record(path: str | PathLike[str], weights_only: bool) -> Settings:
    """Read the record from a checkpoint file, which must have one."""
    try:
        # The meta device spares the memory of the weights.
        checkpoint = torch.load(path, map_location="meta", weights_only=weights_only)
    except FileNotFoundError:
        raise
    except Exception as error:  # torch.load has a different exception for each way in which a file can be bad.
        raise ValueError(
            f"Cannot read {path} as a checkpoint ({type(error).__name__}). Either the file is damaged, or it holds "
            "Python objects, such as hyperparameters that are not plain values. If you trust it, pass "
            "weights_only=False."
        ) from error
    settings = read_record(checkpoint) if isinstance(checkpoint, Mapping) else None
    if settings is None:
        raise ValueError(
            f"{path} has no training record: it was trained without WeightRotationCallback, or saved with "
            "save_weights_only=True. Call the constructor instead, with the max_angle and method used in training."
        )
    return settings
