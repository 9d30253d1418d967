"""Call a model once per orientation and merge what it returns. The callback and the module both run on this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_rotreg import checks
from lightning_rotreg.ensemble.fast.passes import FastPasses
from lightning_rotreg.ensemble.merging import Merger
from lightning_rotreg.ensemble.orientations import check_count, resolve, spread_orientations
from lightning_rotreg.ensemble.reductions import Reduction, check_reduction
from lightning_rotreg.ensemble.trees import copy_inputs
from lightning_rotreg.ensemble.uncertainty import READINGS
from lightning_rotreg.layers import Layer, find_convs, require_rotatable
from lightning_rotreg.patching import RotatedConvs
from lightning_rotreg.record import Settings


@dataclass
class Options:
    """The user's arguments, checked. ``given`` holds those that would otherwise follow the training record."""

    num_orientations: int
    reduction: Reduction
    uncertainty: str | None
    keep_views: bool
    fast: bool
    given: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.num_orientations = check_count(self.num_orientations, self.given.get("angles"))
        self.reduction = check_reduction(self.reduction)
        if self.uncertainty is not None:
            checks.choice("uncertainty", self.uncertainty, READINGS)
        self.keep_views = checks.switch("keep_views", self.keep_views)
        self.fast = checks.switch("fast", self.fast)


class Ensemble:
    """One model at a fixed set of orientations."""

    def __init__(
        self, model: nn.Module, options: Options, trained: Settings | None, owner: str, warn: bool = True
    ) -> None:
        self.options = options
        self.settings = settings = resolve(options.given, trained, owner, warn)
        self.orientations = spread_orientations(settings, options.num_orientations)
        self.layers: Sequence[Layer] = find_convs(model, settings.include, settings.exclude, settings.plane)
        require_rotatable(model, self.layers)
        self.convs = RotatedConvs(self.layers)
        for orientation in self.orientations:
            self.convs.prepare(orientation)
        self.fast = FastPasses(model, self.convs, self.orientations) if options.fast else None
        self._audit_due = True

    def release(self) -> None:
        """Free the cached weights now, and not whenever the garbage collector next looks for cycles."""
        self.fast = None

    def run(self, predict: Callable[..., Any], args: Any, kwargs: Any, count_votes: bool = False) -> Merger:
        merger = Merger(self.options.reduction, self.options.uncertainty, self.options.keep_views, count_votes)
        tracing = torch.compiler.is_compiling()
        # The forward may edit its input. It does so once, as without TTA; later passes get copies.
        pristine = copy_inputs((args, kwargs))

        def one_pass(index: int) -> Any:
            self.convs.orientation = self.orientations[index]
            pass_args, pass_kwargs = copy_inputs(pristine) if index else (args, kwargs)
            audit, self._audit_due = self._audit_due and not tracing, self._audit_due and tracing
            with self.convs.audited() if audit else nullcontext():
                return predict(*pass_args, **pass_kwargs)

        with self.convs.at(self.orientations[0]):
            plain: Iterator[Any] = map(one_pass, range(len(self.orientations)))
            for output in plain if self.fast is None or tracing else self.fast.outputs(one_pass, (args, kwargs)):
                merger.add(output)
        return merger
