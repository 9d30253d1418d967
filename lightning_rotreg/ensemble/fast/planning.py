"""Fit the leading ops of a replay to the CPU: large batches in chunks, small nets with all orientations at once."""

import math
from collections import Counter
from typing import Any

from torch import Tensor

from lightning_rotreg.ensemble.fast import ops
from lightning_rotreg.ensemble.fast.fusion import FusedConv
from lightning_rotreg.ensemble.fast.recording import Node

# Elements in the largest activation of a chunk, without and with stacked orientations.
CHUNK = 2**21
STACKED_CHUNK = 2**20
# Elements that stacked orientations may hand on, which bounds their memory however many there are.
HANDED_ON = 2**22
# A conv with more weights than this gains nothing from sharing a call.
_STACKED_WEIGHTS = 40_000


def image_arguments(node: Node) -> int:
    name = ops.base_name(node.name)
    if name in ("cat", "concat"):
        return len(node.args[0])
    return len(node.args) if name == "fused" or name in ops.ARITHMETIC else 1


def rows_of_constants(node: Node, args: tuple[Any, ...], rows: slice, batch: int) -> tuple[Any, ...]:
    """Cut the constants that hold one item per image, such as the model's input, down to this chunk."""

    def cut(recorded: Any, value: Any) -> Any:
        per_image = isinstance(recorded, Tensor) and recorded.ndim == 4 and len(recorded) == batch
        return value[rows] if per_image else value

    if ops.base_name(node.name) in ("cat", "concat"):
        return (list(map(cut, node.args[0], args[0])), *args[1:])
    count = image_arguments(node)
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


def plan_chunks(nodes: list[Node], batch: int) -> tuple[int, int]:
    """How many leading nodes to run in chunks, and how many images a chunk has."""
    split = largest = 0
    for position, node in enumerate(nodes):
        if not _keeps_samples_apart(node, batch):
            break
        size = max(math.prod(shape) for shape in (node.shape, *(source.shape for source in node.inputs)))
        # Late layers have small activations and large weights, which each chunk would have to read again.
        if size > CHUNK:
            split, largest = position + 1, max(largest, size)
    if not split or batch == 1:
        return 0, batch
    return split, _chunk_size(batch, largest, CHUNK)


def _chunk_size(batch: int, largest: int, limit: int) -> int:
    # Chunks of equal size, where the batch allows.
    return math.ceil(batch / math.ceil(batch / max(limit * batch // largest, 1)))


def plan_stack(nodes: list[Node], results: set[Node], batch: int, copies: int) -> tuple[int, int]:
    """How many leading nodes to run on ``copies`` orientations side by side, and how many images a chunk has."""
    unread = Counter([*results, *(source for node in nodes for source in node.inputs)])
    split = largest = live = 0
    for position, node in enumerate(nodes):
        size = copies * math.prod(node.shape)
        if not (
            0 < size <= batch * STACKED_CHUNK and _keeps_samples_apart(node, batch) and _keeps_channels_apart(node)
        ):
            break
        unread.subtract(node.inputs)
        live += size - sum(copies * math.prod(source.shape) for source in set(node.inputs) if not unread[source])
        largest = max(largest, size)
        if live <= HANDED_ON:
            split = position + 1
    return (split, _chunk_size(batch, largest, STACKED_CHUNK)) if split else (0, batch)


def _keeps_channels_apart(node: Node) -> bool:
    conv, name = node.function, ops.base_name(node.name)
    if isinstance(conv, FusedConv):
        # The first conv reads the input, which all orientations share.
        shares_input = conv.groups == 1 and len(node.args) == 1
        return conv.weight.numel() <= _STACKED_WEIGHTS and (len(node.inputs) == len(node.args) or shares_input)
    if any(isinstance(value, Tensor) for value in (*node.args, *node.kwargs.values())):
        return False
    if name in ops.ARITHMETIC or name in ops.ACTIVATIONS:
        return all(source.shape[:2] == node.shape[:2] and len(source.shape) == 4 for source in node.inputs)
    return name in ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
