"""Argument checks shared by the functions and the callbacks. Each returns the value as a plain Python type."""

import math
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

Patterns = str | Sequence[str] | None
Plane = tuple[int, int]

LAST_TWO: Plane = (-2, -1)


def finite(name: str, value: Any, *, minimum: float = -math.inf) -> float:
    try:
        number = math.nan if isinstance(value, bool | str) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or number < minimum:
        bound = f" of at least {minimum:g}" if math.isfinite(minimum) else ""
        raise ValueError(f"{name} must be a finite number{bound}, got {value!r}.")
    return number


def whole(name: str, value: Any, *, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not minimum <= value <= maximum:
        bound = f"from {minimum} to {maximum}" if math.isfinite(maximum) else f"of at least {minimum}"
        raise ValueError(f"{name} must be a whole number {bound}, got {value!r}.")
    return operator.index(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def switch(name: str, value: Any) -> bool:
    # The string "false" would otherwise count as true.
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def angle_list(value: Any) -> tuple[float, ...]:
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else []
    if not listed:
        raise ValueError(f"angles must list at least one angle in degrees, such as [0, 90, 180, 270], got {value!r}.")
    return tuple(finite("each of angles", angle) for angle in listed)


def patterns(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise ValueError(
                f"{name} takes glob patterns on module names, such as 'backbone.layer*', "
                f"got a {type(pattern).__name__}. The names are those of model.named_modules()."
            )
    return tuple(listed)


def plane(value: Any) -> Plane:
    axes = tuple(value) if isinstance(value, Iterable) else ()
    if len(axes) != 2 or axes[0] == axes[1] or not all(axis in (-3, -2, -1) for axis in axes):
        raise ValueError(
            f"plane must be two different axes out of -3 (depth), -2 (height) and -1 (width), got {value!r}."
        )
    return int(axes[0]), int(axes[1])


def grouping(filters: int, groups: Any) -> int:
    if filters % whole("groups", groups, minimum=1):
        raise ValueError(f"groups={groups} does not divide the weight's first dimension, {filters}. Pass conv.groups.")
    return operator.index(groups)
