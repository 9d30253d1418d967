"""Where each layer really keeps its filters. Editing ``.weight`` of a pruned or normalized layer would do nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from lightning_rotreg.layers import CONVS, looks_like_conv
from lightning_rotreg.selection import select


@dataclass(eq=False)
class StoredWeight:
    """A layer's filters: ``parameter``, times ``mask`` if pruned, or rescaled to ``gain`` if weight-normed."""

    name: str
    parameter: Tensor
    groups: int
    transposed: bool
    module: nn.Module
    pruned: bool = False
    gain: Tensor | None = None

    def read(self) -> Tensor:
        """The filters that the layer uses. After editing them, call `write`."""
        if self.pruned:
            return self.parameter.detach() * self.module.get_buffer("weight_mask")
        if self.gain is not None:
            return self.parameter.detach() * self.gain.detach() / self._norm(self.gain)
        return self.parameter

    def write(self, weight: Tensor) -> None:
        if weight is self.parameter:
            return
        change = weight - self.read()
        if self.gain is None:
            self.parameter.detach().addcmul_(change, self.module.get_buffer("weight_mask"))
        else:
            before = self._norm(self.gain)
            self.parameter.detach().add_((change * before / self.gain.detach()).nan_to_num_(0, 0, 0))
            self.gain.detach().mul_(self._norm(self.gain) / before)

    def _norm(self, gain: Tensor) -> Tensor:
        dims = [dim for dim in range(self.parameter.ndim) if gain.ndim == 0 or gain.shape[dim] == 1]
        norm: Tensor = torch.linalg.vector_norm(self.parameter.detach(), dim=dims, keepdim=True)
        return norm.view(gain.shape)


def find_stored_weights(
    model: nn.Module, include: Sequence[str] | None, exclude: Sequence[str] | None, linear: bool
) -> tuple[list[StoredWeight], list[str], list[str]]:
    """Return the layers to orthogonalize, the names of those with no pair of filters, and of those out of reach."""
    kinds = (*CONVS, nn.Linear) if linear else CONVS
    members = select(model, include, exclude)
    # Editing a weight that is tied to an excluded layer would edit that layer.
    seen = {id(weight) for member in members if member.excluded for weight in member.module.parameters(recurse=False)}
    taken, unpaired, unreachable = [], [], []
    for member in members:
        name, module = member.name or "the model", member.module
        if member.left_out or not (isinstance(module, kinds) or looks_like_conv(module)):
            continue
        stored = _locate(name, module) if isinstance(module, kinds) else None
        if stored is None:
            unreachable.append(name)
        elif getattr(module, "out_channels", getattr(module, "out_features", 0)) < 2 * stored.groups:
            unpaired.append(name)
        elif is_lazy(stored.parameter) or id(stored.parameter) not in seen:
            seen.add(id(stored.parameter))
            taken.append(stored)
    return taken, unpaired, unreachable


def _locate(name: str, module: nn.Module) -> StoredWeight | None:
    layout = (getattr(module, "groups", 1), getattr(module, "transposed", False), module)
    own = dict(module.named_parameters(recurse=False))
    buffers = dict(module.named_buffers(recurse=False))
    if parametrize.is_parametrized(module, "weight"):
        chain = module.get_submodule("parametrizations.weight")
        steps = [type(step).__name__ for step in chain.children()]
        own = dict(chain.named_parameters(recurse=False))
        if steps == ["_WeightNorm"]:
            return StoredWeight(name, own["original1"], *layout, gain=own["original0"])
        # Spectral norm divides all filters by one number, which changes neither the pair nor the step.
        return StoredWeight(name, own["original"], *layout) if steps == ["_SpectralNorm"] else None
    if "weight" in own:
        return StoredWeight(name, own["weight"], *layout)
    if "weight_orig" in own and ("weight_mask" in buffers or "weight_u" in buffers):
        return StoredWeight(name, own["weight_orig"], *layout, pruned="weight_mask" in buffers)
    if "weight_v" in own and "weight_g" in own:
        return StoredWeight(name, own["weight_v"], *layout, gain=own["weight_g"])
    return None
