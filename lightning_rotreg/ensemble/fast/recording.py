"""Record the ops that one real pass applies to rotated convs' outputs, so that other orientations can replay them.

A trace made ahead of time would miss whatever the model's Python decides from its input or its state. A recording
made in each call cannot: all that does not depend on the orientation has really run, and enters as constants.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_rotreg.ensemble.fast import ops
from lightning_rotreg.ensemble.trees import leaves, map_leaves
from lightning_rotreg.layers import Layer


@dataclass(eq=False)
class Node:
    """One op. Its arguments hold `Node` and `Turned` where they depend on the orientation, else the values used."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: tuple[int, ...] = ()
    in_place: bool = False
    inputs: list["Node"] = field(default_factory=list)

    def arg(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


@dataclass(eq=False)
class Turned:
    """A weight as it was handed to its conv, before rotation."""

    layer: Layer
    weight: Tensor


@dataclass
class Recording:
    nodes: list[Node]
    output: Any
    results: dict[str, Node]


class _Unreplayable(Exception):
    pass


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Apply ``replace`` to an op's argument, or to each item of it."""
    if type(value) in (tuple, list):
        return type(value)([substitute(item, replace) for item in value])
    return replace(value)


class Recorder(TorchFunctionMode):
    """Watches a pass without changing it. ``obstacle`` says why the pass cannot be replayed, if it cannot."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.paused = False
        self._nodes: list[Node] = []
        # Weak, so that the pass frees its activations as usual.
        self._values = WeakTensorKeyDictionary()
        self._edits: dict[int, int] = {}
        given = [*leaves(inputs).values()]
        for module in model.modules():
            given += [*module._parameters.values(), *module._buffers.values()]
        self._given = {id(tensor): tensor for tensor in given}

    def note_turned(self, turned: Tensor, layer: Layer, weight: Tensor) -> None:
        if isinstance(self._values.get(weight, (None,))[0], Node):
            self.obstacle = "a conv's weight depends on an earlier conv's output"
        self._values[turned] = (Turned(layer, weight), None)

    def finish(self, output: Any) -> Recording | None:
        results = {}
        try:
            for path, leaf in leaves(output).items():
                if not isinstance(leaf, Tensor | int | float | str | None):
                    raise _Unreplayable(f"the output holds a {type(leaf).__name__}")
                if isinstance(node := self._look_up(leaf), Node):
                    results[path] = node
        except _Unreplayable as problem:
            self.obstacle = self.obstacle or str(problem)
        # The first orientation's own results would only take up memory.
        template = map_leaves(lambda path, leaf: None if path in results else leaf, output)
        return None if self.obstacle or not results else Recording(self._nodes, template, results)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            self.obstacle = "part of the model is compiled"
        if self.paused or self.obstacle:
            return func(*args, **kwargs)
        name = ops.name_of(func)
        if name in ops.METADATA:
            return func(*args, **kwargs)
        try:
            node = self._before(func, name, args, kwargs)
        except _Unreplayable as problem:
            self.obstacle = str(problem)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if node is None:
            substitute(result, self._note_constant)
        else:
            self._after(node, args[0] if args else None, result)
        return result

    def _before(self, func: Any, name: str, args: Any, kwargs: Any) -> Node | None:
        found: list[Any] = []

        def look_up(value: Any) -> Any:
            value = self._look_up(value)
            if isinstance(value, Node | Turned):
                found.append(value)
            return value

        node = Node(
            func, name, substitute(tuple(args), look_up), {k: substitute(v, look_up) for k, v in kwargs.items()}
        )
        node.in_place = ops.edits_in_place(name, args, kwargs)
        if ops.is_stateful(name, args, kwargs):
            raise _Unreplayable(f"{name} is random or updates statistics")
        if not found:
            if node.in_place and self._nodes:
                raise _Unreplayable(f"{name} edits a tensor that earlier ops may have read")
            return None
        if not ops.is_replayable(func, name, args, kwargs):
            raise _Unreplayable(f"{name} is not known to be safe to replay")
        if node.in_place and not isinstance(node.arg(0, "input"), Node):
            raise _Unreplayable(f"{name} writes a conv's output into another tensor")
        node.inputs = [value for value in found if isinstance(value, Node)]
        return node

    def _after(self, node: Node, first: Any, result: Any) -> None:
        if result is first and not node.in_place:  # Such as dropout in eval mode.
            return
        if node.in_place:
            self._edits[_storage(result)] = self._edits.get(_storage(result), 0) + 1
        self._nodes.append(node)
        if isinstance(result, Tensor):
            self._note_result(result, node)
        elif isinstance(result, tuple | list) and all(isinstance(part, Tensor) for part in result):
            for index, part in enumerate(result):
                self._nodes.append(Node(ops.item_of, "item_of", (node, index), {}, inputs=[node]))
                self._note_result(part, self._nodes[-1])
        else:
            self.obstacle = f"{node.name} hands a conv's output to Python"

    def _note_result(self, tensor: Tensor, node: Node) -> None:
        node.shape = tuple(tensor.shape)
        self._values[tensor] = (node, self._edits.get(_storage(tensor), 0))

    def _note_constant(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._values[value] = (None, None)

    def _look_up(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if type(value) not in (Tensor, nn.Parameter):
            raise _Unreplayable(f"the pass uses a {type(value).__name__}")
        if id(value) in self._given:
            return value
        entry = self._values.get(value)
        if entry is None:
            # TorchScript and compiled extensions run unseen, and might have made it from a conv's output.
            if self._nodes:
                raise _Unreplayable("a tensor comes from code that cannot be watched")
            self._note_constant(value)
            return value
        source, edits = entry
        if edits is not None and edits != self._edits.get(_storage(value), 0):
            raise _Unreplayable("a tensor is edited in place through another view of it")
        return value if source is None else source


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
