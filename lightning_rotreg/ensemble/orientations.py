"""Which orientations to evaluate at."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_rotreg import checks
from lightning_rotreg.record import Settings
from lightning_rotreg.rotation import Orientation

DEFAULT_COUNT = 16
MAX_COUNT = 3600


def check_count(count: Any, angles: Sequence[float] | None) -> int:
    """The number of angles to use, given the two arguments that can state it."""
    checked = checks.whole("num_orientations", count, minimum=1, maximum=MAX_COUNT)
    if angles is None:
        return checked
    if checked not in (DEFAULT_COUNT, len(angles)):
        raise ValueError(f"angles lists {len(angles)} orientations, but num_orientations is {count}. Give one of them.")
    return len(angles)


def resolve(given: Mapping[str, Any], trained: Settings | None, owner: str, warn: bool = True) -> Settings:
    """What the user gave, then what training used, then the defaults, with a warning."""
    settings = replace(trained or Settings(), **given)
    if "max_angle" in given:
        settings.angles = None
    assumed = []
    if "max_angle" not in given and "angles" not in given:
        assumed.append("max_angle=180 (the full circle)")
    if "method" not in given and any(angle % 90 for angle in settings.angles or [settings.max_angle and 1]):
        assumed.append(f"method={settings.method!r}")
    if trained is None and assumed and warn:
        warnings.warn(
            f"{owner} found no record of how this model was trained, and assumes {' and '.join(assumed)}. "
            "Orientations that training did not use destroy accuracy. Pass ckpt_path= to the Trainer's call, or use "
            f"{owner}.from_checkpoint, or state max_angle and method.",
            stacklevel=3,
        )
    return settings


def spread_orientations(settings: Settings, count: int) -> list[Orientation]:
    """``count`` evenly spread angles; each of them mirrored as well, with ``flip``."""
    if settings.angles is not None:
        angles = _thin(settings.angles, count)
    elif settings.max_angle >= 180:
        angles = [360 * i / count for i in range(count)]
    elif count == 1 or settings.max_angle == 0:
        angles = [0.0]
    else:
        angles = [settings.max_angle * (2 * i / (count - 1) - 1) for i in range(count)]
    flips = (False, True) if settings.flip else (False,)
    return [Orientation(angle, settings.method, flip) for flip in flips for angle in angles]


def _thin(angles: Sequence[float], count: int) -> list[float]:
    """At most ``count`` of ``angles``, evenly spaced, starting from the one nearest to upright."""
    if count >= len(angles):
        return list(angles)
    ordered = sorted((angle + 180) % 360 - 180 for angle in angles)
    start = ordered.index(min(ordered, key=abs))
    return [ordered[(start + round(i * len(ordered) / count)) % len(ordered)] for i in range(count)]
