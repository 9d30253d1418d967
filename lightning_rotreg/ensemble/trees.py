"""Walk the tuples, lists, mappings and dataclasses that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor, nn


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "output") -> Any:
    """Rebuild ``tree`` with ``function(path, leaf)`` for each leaf. Containers keep their types."""
    if isinstance(tree, Mapping):
        items = {key: map_leaves(function, value, f"{path}[{key!r}]") for key, value in tree.items()}
        rebuilt = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in items.items():
            rebuilt[key] = value
        return rebuilt
    if isinstance(tree, tuple | list):
        values = [map_leaves(function, value, f"{path}[{index}]") for index, value in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | nn.Module):
        clone = copy.copy(tree)
        for field in dataclasses.fields(tree):
            if hasattr(tree, field.name):
                value = map_leaves(function, getattr(tree, field.name), f"{path}.{field.name}")
                object.__setattr__(clone, field.name, value)
        return clone
    return function(path, tree)


def leaves(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, tree)
    return found


def copy_inputs(tree: Any) -> Any:
    """A copy that a forward may edit in place."""
    return map_leaves(_copy_leaf, tree)


def _copy_leaf(path: str, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    held = {name: value for name, value in getattr(leaf, "__dict__", {}).items() if isinstance(value, Tensor)}
    if held and not callable(leaf):  # A batch object of the user's own.
        leaf = copy.copy(leaf)
        vars(leaf).update(copy_inputs(held))
    return leaf
