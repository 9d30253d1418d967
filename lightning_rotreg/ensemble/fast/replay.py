"""Replay a recording at another orientation, in chunks of the batch that fit the CPU's cache."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rotreg.ensemble.fast import fusion, ops
from lightning_rotreg.ensemble.fast.cache import WeightCache
from lightning_rotreg.ensemble.fast.recording import Node, Recording, Turned, substitute
from lightning_rotreg.ensemble.trees import map_leaves
from lightning_rotreg.layers import Layer
from lightning_rotreg.rotation import Orientation

# Elements in the largest activation of a chunk.
CHUNK = 2**20


class Program:
    """A recording, made ready to run.

    Only the leading ops that treat each image on its own are chunked. The rest see the whole batch, so a model that
    couples its samples still does.
    """

    def __init__(
        self,
        recording: Recording,
        orientations: Sequence[Orientation],
        cache: WeightCache,
        turn: Callable[[int, Layer, Tensor], Tensor],
    ) -> None:
        self.recording = recording
        self.turn = turn
        self.results = set(recording.results.values())
        nodes = recording.nodes
        if fusion.available():
            nodes = fusion.fuse(nodes, self.results, orientations)
        self.signature = hash(tuple(node.name for node in nodes))
        readers = Counter(source for node in nodes for source in node.inputs)
        for position, node in enumerate(nodes):
            if isinstance(node.function, fusion.FusedConv):
                node.function.attach(cache, position)
            elif node.name in ("view", "view_as"):
                # Activations are channels_last here, which a view may not fit.
                node.function = Tensor.reshape if node.name == "view" else Tensor.reshape_as
            elif node.in_place:
                source = node.args[0]
                fresh = source.name == "fused" or source.in_place or ops.base_name(source.name) in ops.FRESH
                if not fresh or readers[source] > 1 or source in self.results:
                    node.function = _on_a_copy(node.function)

        self.batch = nodes[0].shape[0]
        split, self.chunk = _plan_chunks(nodes, self.batch)
        self.head, self.tail = nodes[:split], nodes[split:]
        wanted = self.results.union(source for node in self.tail for source in node.inputs)
        self.handed_on = [node for node in self.head if node in wanted]
        last_reader = {source: node for node in nodes for source in node.inputs}
        self.spent: dict[Node, list[Node]] = {node: [] for node in nodes}
        for source, node in last_reader.items():
            if source not in self.results:
                self.spent[node].append(source)
        # Every orientation reads these, so put them into the convs' layout once.
        for node in nodes:
            if node.name == "fused" and isinstance(node.args[0], Tensor):
                node.args = (node.args[0].contiguous(memory_format=torch.channels_last), *node.args[1:])

    def run(self, index: int) -> Any:
        values: dict[Node, Any] = {}
        if self.head:
            chunks = []
            for start in range(0, self.batch, self.chunk):
                chunk: dict[Node, Any] = {}
                self._execute(self.head, chunk, index, slice(start, start + self.chunk))
                chunks.append([chunk[node] for node in self.handed_on])
            values = dict(zip(self.handed_on, map(torch.cat, zip(*chunks, strict=True)), strict=True))
        self._execute(self.tail, values, index, None)
        results = self.recording.results
        return map_leaves(lambda path, leaf: values[results[path]] if path in results else leaf, self.recording.output)

    def _execute(self, nodes: list[Node], values: dict[Node, Any], index: int, rows: slice | None) -> None:
        def value_of(argument: Any) -> Any:
            if type(argument) is Node:
                return values[argument]
            if type(argument) is Turned:
                return self.turn(index, argument.layer, argument.weight)
            return argument

        for node in nodes:
            args = substitute(node.args, value_of)
            if rows is not None and len(node.inputs) < _image_arguments(node):
                args = _rows_of_constants(node, args, rows, self.batch)
            if node.name == "fused":
                values[node] = node.function(index, *args)
            else:
                values[node] = node.function(*args, **{k: substitute(v, value_of) for k, v in node.kwargs.items()})
            for source in self.spent[node]:
                del values[source]


def _on_a_copy(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda tensor, *args, **kwargs: function(tensor.clone(), *args, **kwargs)


def _image_arguments(node: Node) -> int:
    name = ops.base_name(node.name)
    if name in ("cat", "concat"):
        return len(node.args[0])
    return len(node.args) if name == "fused" or name in ops.ARITHMETIC else 1


def _rows_of_constants(node: Node, args: tuple[Any, ...], rows: slice, batch: int) -> tuple[Any, ...]:
    """Cut the constants that hold one item per image, such as the model's input, down to this chunk."""

    def cut(recorded: Any, value: Any) -> Any:
        per_image = isinstance(recorded, Tensor) and recorded.ndim == 4 and len(recorded) == batch
        return value[rows] if per_image else value

    if ops.base_name(node.name) in ("cat", "concat"):
        return (list(map(cut, node.args[0], args[0])), *args[1:])
    count = _image_arguments(node)
    return (*map(cut, node.args[:count], args[:count]), *args[count:])


def _keeps_samples_apart(node: Node, batch: int) -> bool:
    shapes = [node.shape, *(source.shape for source in node.inputs)]
    if not node.args or any(len(shape) != 4 or shape[0] != batch for shape in shapes):
        return False
    if any(isinstance(value, Node) or getattr(value, "ndim", 0) > 1 for value in node.kwargs.values()):
        return False
    name = ops.base_name(node.name)
    if name in ops.PER_IMAGE or name in ops.ACTIVATIONS:
        # Only the first argument may be images; a conv's weight is the one other tensor of four dimensions.
        others = node.args[2:] if name.startswith("conv") else node.args[1:]
        return set(node.inputs) <= {node.args[0]} and all(getattr(value, "ndim", 0) <= 1 for value in others)
    if name in ("cat", "concat"):
        return bool(node.arg(1, "dim", 0) % 4)
    if name == "mean":
        return node.arg(1, "dim") in ((2, 3), [2, 3], (-2, -1), [-2, -1])
    if name == "pad":
        return len(node.arg(1, "pad")) <= 6
    return name == "fused" or name in ops.ARITHMETIC


def _plan_chunks(nodes: list[Node], batch: int) -> tuple[int, int]:
    """How many leading nodes to run in chunks, and how many images a chunk has."""
    split = largest = 0
    for position, node in enumerate(nodes):
        if not _keeps_samples_apart(node, batch):
            break
        size = max(math.prod(shape) for shape in (node.shape, *(source.shape for source in node.inputs)))
        # Late layers have small activations and large weights, which each chunk would have to read again.
        if size > 2 * CHUNK:
            split, largest = position + 1, max(largest, size)
    if not split or batch == 1:
        return 0, batch
    # Chunks of equal size, where the batch allows.
    return split, math.ceil(batch / math.ceil(batch / max(CHUNK * batch // largest, 1)))
