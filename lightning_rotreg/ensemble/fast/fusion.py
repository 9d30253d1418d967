"""Run a conv, and the BatchNorm, sum and activation after it, as one oneDNN call on prepacked weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_rotreg.ensemble.fast.cache import Entry, WeightCache, fetch
from lightning_rotreg.ensemble.fast.ops import base_name
from lightning_rotreg.ensemble.fast.recording import Node, Turned
from lightning_rotreg.rotation import Orientation

_PLAIN = {"relu": "relu", "silu": "swish", "hardswish": "hardswish", "sigmoid": "sigmoid", "tanh": "tanh"}
_Activation = tuple[str, list[float], str]
_NONE: _Activation = ("none", [], "")


def available() -> bool:
    # These are the private ops behind torch.compile's CPU backend. Without them, convs replay as recorded.
    names = ("_convolution_pointwise", "_reorder_convolution_weight")
    return bool(torch.backends.mkldnn.enabled) and all(hasattr(torch.ops.mkldnn, name) for name in names)


@dataclass(eq=False)
class FusedConv:
    """Called as ``(orientation index, input[, summand])``.

    A ``stacked`` one runs all orientations but the first at once, side by side on the channel dimension.
    """

    conv: Node
    orientations: Sequence[Orientation]
    norm: Node | None = None
    activation: _Activation = _NONE
    stacked: bool = False
    entry: Entry | None = None

    def __post_init__(self) -> None:
        conv = self.conv
        sizes = (conv.arg(4, "padding", 0), conv.arg(3, "stride", 1), conv.arg(5, "dilation", 1))
        self.sizes = [_pair(size) for size in sizes]
        self.groups: int = conv.arg(6, "groups", 1)
        weight = conv.arg(1, "weight")
        self.layer = weight.layer if isinstance(weight, Turned) else None
        self.weight: Tensor = weight.weight if isinstance(weight, Turned) else weight
        self.reads_constant = not isinstance(conv.args[0], Node)

    def sources(self) -> list[Any]:
        """All that the packed weights depend on: weight, bias, then BatchNorm's mean, variance, scale, shift, eps."""
        norm = self.norm
        statistics = [] if norm is None else [*norm.args[1:3], *(norm.kwargs[k] for k in ("weight", "bias", "eps"))]
        return [self.weight, self.conv.arg(2, "bias"), *statistics]

    def attach(self, cache: WeightCache, position: int) -> None:
        key = (position, self.layer, self.norm is None, self.stacked, self.reads_constant, str(self.sizes), self.groups)
        copies = len(self.orientations) - 1 if self.layer or self.stacked else 1
        self.entry = cache.entry(key, self.sources(), copies)

    def __call__(self, index: int, *images: Tensor) -> Tensor:
        slot = index if self.layer and not self.stacked else 0
        weight, bias, geometry = fetch(self.entry, slot, lambda: self._pack(index, images[0]))
        as_volume = weight.ndim == 5
        image, *summand = map(_batch_last if as_volume else _channels_last, images)
        op = torch.ops.mkldnn._convolution_pointwise
        if summand:
            after = None if self.activation is _NONE else "relu"
            output = op.binary(image, *summand, weight, bias, *geometry, "add", None, after, [], None)
        else:
            output = op.default(image, weight, bias, *geometry, *self.activation)
        return output[0].permute(3, 0, 1, 2) if as_volume else output  # type: ignore[no-any-return]

    def _pack(self, index: int, image: Tensor) -> tuple[Tensor, Tensor | None, list[Any]]:
        indices = range(1, len(self.orientations)) if self.stacked else [index]
        weights, biases = zip(*map(self._folded, indices), strict=True)
        weight = torch.cat(weights) if self.stacked else weights[0]
        bias = None if biases[0] is None else torch.cat(biases)
        groups = self.groups * (1 if self.reads_constant else len(indices))
        sizes, shape = self.sizes, list(image.shape)
        # oneDNN vectorizes along rows and skips padding across them, so on tiny maps the batch makes a better row.
        if (
            self.conv.shape[3] <= 4
            and len(image) >= 8
            and groups == 1
            and weight[0].numel() >= 1024
            and weight.shape[3] > 1
        ):
            weight, shape = weight[..., None], [1, *shape[1:], shape[0]]
            sizes = [[*size, neutral] for size, neutral in zip(sizes, (0, 1, 1), strict=True)]
        # The best layout depends on the input's shape.
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *sizes, groups, shape), bias, [*sizes, groups]

    def _folded(self, index: int) -> tuple[Tensor, Tensor | None]:
        weight, bias, *statistics = self.sources()
        if self.layer:
            weight = self.orientations[index].apply(weight)
        if statistics:
            mean, variance, scale, shift, eps = statistics
            factor = (variance + eps).rsqrt() * (1 if scale is None else scale)
            weight = (weight.mul_ if self.layer else weight.mul)(factor[:, None, None, None])
            bias = ((0 if bias is None else bias) - mean) * factor + (0 if shift is None else shift)
        return weight, bias


def _channels_last(image: Tensor) -> Tensor:
    return image.contiguous(memory_format=torch.channels_last)


def _batch_last(image: Tensor) -> Tensor:
    return image.permute(1, 2, 3, 0)[None].contiguous(memory_format=torch.channels_last_3d)


def fuse(nodes: list[Node], results: set[Node], orientations: Sequence[Orientation]) -> list[Node]:
    """Rewrite the last node of each chain into a `FusedConv`, and leave the chain's other nodes out."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            readers[source].append(node)
    absorbed: set[Node] = set()

    def sole_reader(node: Node) -> Node | None:
        # Anything else that reads a conv's output must see it as it was.
        alone = len(readers[node]) == 1 and node not in results
        return (
            readers[node][0]
            if alone and readers[node][0] not in absorbed and readers[node][0].name != "fused"
            else None
        )

    for conv in nodes:
        if not _is_fusable(conv):
            continue
        # Copies, because the chain's last node is rewritten below.
        fused, chain, arguments = FusedConv(replace(conv), orientations), [conv], [conv.args[0]]
        if (norm := sole_reader(conv)) and norm.name == "batch_norm" and norm.inputs == [conv] and len(norm.args) == 3:
            fused.norm = replace(norm)
            chain.append(norm)
        if (total := sole_reader(chain[-1])) and _is_sum(total):
            arguments += [source for source in total.inputs if source is not chain[-1]]
            chain.append(total)
        last = sole_reader(chain[-1])
        # After a sum, oneDNN offers only ReLU.
        if last and (activation := _activation(last)) and (len(arguments) == 1 or activation[0] == "relu"):
            fused.activation = activation
            chain.append(last)
        absorbed.update(chain[:-1])
        end = chain[-1]
        end.function, end.name, end.args, end.kwargs, end.in_place = fused, "fused", tuple(arguments), {}, False
        end.inputs = [argument for argument in arguments if isinstance(argument, Node)]
    return [node for node in nodes if node not in absorbed]


def _is_fusable(conv: Node) -> bool:
    if conv.name != "conv2d" or len(conv.shape) != 4 or not conv.args or isinstance(conv.arg(4, "padding"), str):
        return False
    weight = conv.arg(1, "weight")
    weight = weight.weight if isinstance(weight, Turned) else weight
    fixed = isinstance(weight, Tensor) and not isinstance(conv.arg(2, "bias"), Node)
    return fixed and weight.dtype == torch.float32 and weight.is_cpu


def _is_sum(node: Node) -> bool:
    shapes = [source.shape for source in node.inputs]
    return base_name(node.name) == "add" and not node.kwargs and shapes == [node.shape] * 2


def _activation(node: Node) -> _Activation | None:
    name = base_name(node.name)
    if name in _PLAIN:
        return _PLAIN[name], [], ""
    if name == "relu6":
        return "hardtanh", [0.0, 6.0], ""
    if name == "hardtanh":
        return name, [node.arg(1, "min_val", -1.0), node.arg(2, "max_val", 1.0)], ""
    if name == "leaky_relu":
        return name, [node.arg(1, "negative_slope", 0.01)], ""
    return (name, [], node.kwargs.get("approximate", "none")) if name == "gelu" else None


def _pair(size: int | Sequence[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else [size[0], size[-1]]
