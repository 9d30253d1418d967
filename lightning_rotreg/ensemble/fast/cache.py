"""Weights derived for each orientation, kept for as long as what they came from has the same values."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# Beyond this, weights are derived anew in each pass.
CAP_BYTES = 2 * 2**30


@dataclass
class Entry:
    sources: list[Any]
    size: int
    values: dict[int, Any] = field(default_factory=dict)
    checked: bool = True


class WeightCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}

    def start_call(self) -> None:
        for entry in self._entries.values():
            entry.checked = False

    def entry(self, key: Hashable, sources: Sequence[Any], copies: int) -> Entry | None:
        """The place for ``copies`` weights made from ``sources``, or None if there is no room."""
        entry = self._entries.get(key)
        # By value: version counters miss edits through .data, and inference tensors have none.
        if entry is not None and (entry.checked or all(map(_same, entry.sources, sources))):
            entry.checked = True
            return entry
        self._entries.pop(key, None)
        size = (copies + 1) * sum(source.nbytes for source in sources if isinstance(source, Tensor))
        if size + sum(other.size for other in self._entries.values()) > CAP_BYTES:
            return None
        snapshot = [source.detach().clone() if isinstance(source, Tensor) else source for source in sources]
        entry = self._entries[key] = Entry(snapshot, size)
        return entry

    def drop_unused(self) -> None:
        """Make room, after a call that took another path through the model."""
        self._entries = {key: entry for key, entry in self._entries.items() if entry.checked}


def fetch(entry: Entry | None, index: int, make: Callable[[], Any]) -> Any:
    if entry is None:
        return make()
    if index not in entry.values:
        entry.values[index] = make()
    return entry.values[index]


def _same(kept: Any, now: Any) -> bool:
    if isinstance(kept, Tensor) and isinstance(now, Tensor):
        return kept.dtype == now.dtype and kept.device == now.device and torch.equal(kept, now)
    return not isinstance(kept, Tensor) and not isinstance(now, Tensor) and bool(kept == now)
