"""Find the call in a user's step that makes the whole prediction, and put the ensemble in its place."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.loss import _Loss

from lightning_rotreg.ensemble.bare_heads import BareHeadWatch
from lightning_rotreg.ensemble.engine import Ensemble
from lightning_rotreg.patching import Patch
from lightning_rotreg.selection import is_metric, near_names, select

Runner = Callable[[str, Callable[..., Any], Any, Any], Any]

_HOOK_NAME = re.compile(r"(^|\.)(training|validation|test|predict)_step$")
_HOW = """Give the LightningModule a method that makes the whole prediction, call it in the step, and name it as target:

    def whole_prediction(self, x):
        return self.head(self.backbone(x))

    MultiOrientationTTA(target="whole_prediction")

If one of the two is no part of the prediction, such as a teacher, list it in exclude= instead."""


class Interceptor:
    """Inside `step`, the outermost call into a module with rotated convs, or into ``target``, goes to ``runner``."""

    def __init__(self, model: nn.Module, ensemble: Ensemble, target: str | None, runner: Runner) -> None:
        self.ensemble = ensemble
        self.runner = runner
        self.target = target
        self.merged: _Watch | None = None
        rotated = {layer.module for layer in ensemble.layers if not layer.skipped}
        members = select(model, None, ensemble.settings.exclude)
        self.metrics: list[Any] = [
            m.module for m in members if is_metric(m.module) and hasattr(m.module, "update_count")
        ]
        self.watches = []
        weights: dict[str, Tensor] = {}
        for member in members:
            module = member.module
            convs = frozenset(rotated.intersection(module.modules()))
            if member.excluded or is_metric(module) or (_is_loss(member.name, module) and module is not model):
                # What these call, once the prediction is made, is their own business.
                if next(module.parameters(), None) is not None:
                    self.watches.append(_Watch(member.name, module, convs, self._aside))
            elif target is None and not member.in_metric and next(module.parameters(), None) is not None:
                self.watches.append(_Watch(member.name, module, convs, self._outermost))
                weights |= module.named_parameters(member.name, recurse=False)
            elif module in rotated:
                self.watches.append(_Watch(member.name, module, convs, self._outside_target))
        if target is not None:
            owner, method = _locate(model, target)
            if not rotated.intersection(owner.modules()) and method == "forward":
                raise ValueError(f"target={target!r} holds no conv to rotate. Name what makes the whole prediction.")
            self.watches = [watch for watch in self.watches if (watch.module, watch.method) != (owner, method)]
            self.watches.append(_Watch(target, owner, frozenset(), self._repeat, method))
        self._heads = BareHeadWatch(weights, lambda name: self._refuse_split(f"multiplied by self.{name}"))
        self._heads_due = target is None

    @contextmanager
    def step(self) -> Iterator[None]:
        self.merged = None
        self._install()
        # Watching every op takes time, so only the first batch pays for it.
        due, self._heads_due = self._heads_due, False
        try:
            with self._heads if due else nullcontext():
                yield
        finally:
            self._remove()

    def _install(self) -> None:
        self._heads.active = True
        for watch in self.watches:
            watch.install()

    def _remove(self) -> None:
        self._heads.active = False
        for watch in reversed(self.watches):
            watch.remove()

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        self._remove()
        try:
            yield
        finally:
            self._install()

    def _repeat(self, watch: "_Watch", args: Any, kwargs: Any) -> Any:
        updates = [metric.update_count for metric in self.metrics]
        with self._suspended():
            output = self.runner(watch.label, getattr(watch.module, watch.method), args, kwargs)
        if updates != [metric.update_count for metric in self.metrics]:
            raise RuntimeError(
                f"{watch.label} updates a metric, which would count every orientation separately. Update it in the "
                "step, or set target= to an inner module or method that only predicts."
            )
        self.merged = watch
        return output

    def _outermost(self, watch: "_Watch", args: Any, kwargs: Any) -> Any:
        if self.merged is not None and watch.convs != self.merged.convs:
            self._refuse_split(f"called {watch.label}")
        return self._repeat(watch, args, kwargs) if watch.convs else watch.original(*args, **kwargs)

    def _refuse_split(self, deed: str) -> None:
        if self.merged is not None:
            raise RuntimeError(
                f"MultiOrientationTTA merged the output of {self.merged.label}, and the step then {deed}. "
                f"That would average features, not predictions. {_HOW}"
            )

    def _aside(self, watch: "_Watch", args: Any, kwargs: Any) -> Any:
        if self.merged is None and watch.convs and not is_metric(watch.module):
            # It may be a wrapper that calls the net and then a loss.
            return watch.original(*args, **kwargs)
        with self._suspended():
            return watch.original(*args, **kwargs)

    def _outside_target(self, watch: "_Watch", args: Any, kwargs: Any) -> Any:
        raise RuntimeError(
            f"The step ran the conv {watch.label} outside target={self.target!r}, where it would stay upright. Have "
            "the step call the target for the whole prediction, or list this layer in exclude=."
        )


class _Watch(Patch):
    def __init__(
        self,
        name: str,
        module: nn.Module,
        convs: frozenset[nn.Module],
        handle: Callable[["_Watch", Any, Any], Any],
        method: str = "forward",
    ) -> None:
        super().__init__(module, method)
        self.label = f"self.{name}(...)" if name else "self(...)"
        self.convs = convs
        self.handle = handle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.handle(self, args, kwargs)


def _is_loss(name: str, module: nn.Module) -> bool:
    words = f"{name.rpartition('.')[2]} {type(module).__name__}"
    return isinstance(module, _Loss) or re.search(r"(?<![a-z])(loss|criterion)|Loss|Criterion", words) is not None


def _locate(model: nn.Module, target: str) -> tuple[nn.Module, str]:
    """The module and the name of its method that ``target`` stands for."""
    if _HOOK_NAME.search(target):
        raise ValueError(
            f"target={target!r} is a step, whose logs and metrics would count once per orientation. "
            "Name the module or method that makes the prediction."
        )
    *path, last = target.split(".")
    owner = reduce(lambda parent, name: getattr(parent, name, None), path, model)  # type: ignore[arg-type,return-value]
    found = getattr(owner, last, None)
    if isinstance(found, nn.Module):
        return found, "forward"
    if isinstance(owner, nn.Module) and callable(found):
        # torch.compile's wrapper hands attributes on to the module inside it.
        return getattr(found, "__self__", owner) if hasattr(owner, "_orig_mod") else owner, last
    methods = [name for name, value in vars(type(model)).items() if callable(value) and not name.startswith("__")]
    names = [name for name, _ in model.named_modules()] + methods
    raise ValueError(
        f"target={target!r} is no module or method of {type(model).__name__}. "
        f"Nearest names: {near_names(target, names)}."
    )
