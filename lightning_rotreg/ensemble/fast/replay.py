"""Replay a recording at another orientation."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rotreg.ensemble.fast import fusion, ops, planning
from lightning_rotreg.ensemble.fast.cache import WeightCache
from lightning_rotreg.ensemble.fast.recording import Node, Recording, Turned, substitute
from lightning_rotreg.ensemble.trees import map_leaves
from lightning_rotreg.layers import Layer
from lightning_rotreg.rotation import Orientation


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
        self.batch, self.copies = nodes[0].shape[0], len(orientations) - 1
        split, self.chunk = planning.plan_stack(nodes, self.results, self.batch, self.copies)
        self.stacked = split > 0
        if not self.stacked:
            split, self.chunk = planning.plan_chunks(nodes, self.batch)
        self.head, self.tail = nodes[:split], nodes[split:]
        self.signature = hash((self.stacked, split, *(node.name for node in nodes)))
        self._stacks: dict[Node, Sequence[Tensor]] = {}

        readers = Counter(source for node in nodes for source in node.inputs)
        for position, node in enumerate(nodes):
            if isinstance(node.function, fusion.FusedConv):
                node.function.stacked = self.stacked and position < split
                node.function.attach(cache, position)
            elif node.name in ("view", "view_as"):
                # Activations are channels_last here, which a view may not fit.
                node.function = Tensor.reshape if node.name == "view" else Tensor.reshape_as
            elif node.in_place:
                source = node.args[0]
                fresh = source.name == "fused" or source.in_place or ops.base_name(source.name) in ops.FRESH
                if not fresh or readers[source] > 1 or source in self.results:
                    node.function = _on_a_copy(node.function)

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
        if self.stacked and not self._stacks:
            self._stacks = {node: value.chunk(self.copies, 1) for node, value in self._run_head(index).items()}
        values = {node: stack[index - 1] for node, stack in self._stacks.items()} or self._run_head(index)
        self._execute(self.tail, values, index, None)
        results = self.recording.results
        return map_leaves(lambda path, leaf: values[results[path]] if path in results else leaf, self.recording.output)

    def _run_head(self, index: int) -> dict[Node, Any]:
        chunks = []
        for start in range(0, self.batch or 1, self.chunk or 1):
            values: dict[Node, Any] = {}
            self._execute(self.head, values, index, slice(start, start + self.chunk))
            chunks.append([values[node] for node in self.handed_on])
        joined = chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
        return dict(zip(self.handed_on, joined, strict=True))

    def _execute(self, nodes: list[Node], values: dict[Node, Any], index: int, rows: slice | None) -> None:
        def value_of(argument: Any) -> Any:
            if type(argument) is Node:
                return values[argument]
            if type(argument) is Turned:
                return self.turn(index, argument.layer, argument.weight)
            return argument

        for node in nodes:
            args = substitute(node.args, value_of)
            if rows is not None and len(node.inputs) < planning.image_arguments(node):
                args = planning.rows_of_constants(node, args, rows, self.batch)
            if node.name == "fused":
                values[node] = node.function(index, *args)
            else:
                values[node] = node.function(*args, **{k: substitute(v, value_of) for k, v in node.kwargs.items()})
            for source in self.spent[node]:
                del values[source]


def _on_a_copy(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda tensor, *args, **kwargs: function(tensor.clone(), *args, **kwargs)
