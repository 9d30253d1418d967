"""After each optimizer update, nudge every layer's most redundant filter towards orthogonality."""

import warnings
from typing import Any, override

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_rotreg import checks
from lightning_rotreg.callbacks.base import Callback
from lightning_rotreg.checks import Patterns
from lightning_rotreg.orthogonalization import Orthogonalizer, as_filters
from lightning_rotreg.selection import listing
from lightning_rotreg.stored_weights import StoredWeight, find_stored_weights

_SHARDING_STRATEGIES = {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


class FilterOrthogonalizationCallback(Callback):
    """Apply `orthogonalize_` to each conv after each optimizer update, with a step of ``lr * w_ort``.

    Args:
        w_ort: Strength. The authors use 0.01 to 0.1 with SGD; Adam's smaller rates need more.
        include: Glob patterns on module names. Only layers in these modules are taken. Default: all.
        exclude: Glob patterns on the names of modules to leave alone.
        linear: Take Linear layers as well.
        log_projections: Log each layer's longest projection as ``longest_projection/<layer>``.
    """

    def __init__(
        self,
        *,
        w_ort: float = 0.05,
        include: Patterns = None,
        exclude: Patterns = None,
        linear: bool = False,
        log_projections: bool = False,
    ) -> None:
        super().__init__()
        self.w_ort = checks.finite("w_ort", w_ort, minimum=0)
        self.include = checks.patterns("include", include)
        self.exclude = checks.patterns("exclude", exclude)
        self.linear = checks.switch("linear", linear)
        self.log_projections = checks.switch("log_projections", log_projections)
        self._layers: list[StoredWeight] = []
        self._announced: object = None
        self._armed: list[Optimizer] = []
        self._hooked = False
        self._plans: dict[int, tuple[object, Orthogonalizer]] = {}
        self._expected: Optimizer | None = None
        self._projections: dict[str, float] = {}

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._refuse_twin(trainer, FilterOrthogonalizationCallback)
        if stage == "fit" and _SHARDING_STRATEGIES & {kind.__name__ for kind in type(trainer.strategy).__mro__}:
            raise ValueError(
                f"FilterOrthogonalizationCallback needs whole filters, and {type(trainer.strategy).__name__} shards "
                "them. Use strategy='ddp', or remove this callback."
            )

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._announced = None
        self._find_layers(trainer, pl_module)

    @override
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # Pruning moves a layer's weight to another parameter.
        self._find_layers(trainer, pl_module)

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not pl_module.automatic_optimization:
            # A bare optimizer's step announces itself through no Lightning hook.
            for optimizer in trainer.optimizers:
                self._arm(optimizer)

    @override
    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        # This fires between forward and backward, where editing a weight would corrupt the gradients.
        self._arm(optimizer)

    @override
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._arm(optimizer)
        # A gradient scaler may skip the step.
        self._expected = optimizer if getattr(trainer.precision_plugin, "scaler", None) is None else None

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        unseen = self._expected if self._expected in self._armed else None
        self._batch.close()
        if unseen is not None:
            raise RuntimeError(
                f"FilterOrthogonalizationCallback cannot see the updates of {type(unseen).__name__}, which runs no "
                "step hooks. Have it call Optimizer.__init__, or call orthogonalize_ after its step yourself."
            )
        if self._projections:
            pl_module.log_dict(self._projections, on_step=True, on_epoch=False)
            self._projections = {}

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._batch.close()
        self._layers, self._plans = [], {}

    def _arm(self, optimizer: Optimizer) -> None:
        if not self._hooked:
            # The global hook also sees the optimizer inside a wrapper such as Lookahead, which has no hooks itself.
            self._batch.enter_context(register_optimizer_step_post_hook(self._after_step))
            self._batch.callback(self._disarm)
            self._hooked = True
        if optimizer not in self._armed:
            self._armed.append(optimizer)

    def _disarm(self) -> None:
        self._armed, self._hooked, self._expected = [], False, None

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # Wrappers share their parameter groups with the optimizer inside.
        waiting = [armed for armed in self._armed if armed.param_groups[0] is not optimizer.param_groups[0]]
        if len(waiting) == len(self._armed):
            return
        self._armed = waiting
        # A fused optimizer is called even when the gradient scaler has it skip the update.
        if getattr(optimizer, "found_inf", False):
            return
        rates: dict[int, Any] = {
            id(weight): group.get("lr") for group in optimizer.param_groups for weight in group["params"]
        }
        layers = [
            layer
            for layer in self._layers
            if id(layer.parameter) in rates and layer.parameter.requires_grad and layer.parameter.grad is not None
        ]
        if None in rates.values():
            raise ValueError(
                f"FilterOrthogonalizationCallback needs a learning rate. Give {type(optimizer).__name__} one."
            )
        steps = [float(rates[id(layer.parameter)]) * self.w_ort for layer in layers]
        weights = [layer.read() for layer in layers]
        # Its views hold for as long as the weights stay where they are.
        places = [(weight.data_ptr(), weight.shape) for weight in weights]
        if self._plans.get(id(optimizer), (None,))[0] != places:
            filters = [as_filters(w, layer.groups, layer.transposed) for layer, w in zip(layers, weights, strict=True)]
            self._plans[id(optimizer)] = places, Orthogonalizer(filters)
        for layer, weight, length in zip(layers, weights, self._plans[id(optimizer)][1].step(steps), strict=True):
            layer.write(weight)
            if self.log_projections:
                self._projections[f"longest_projection/{layer.name}"] = length

    def _find_layers(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self._layers, unpaired, unreachable = find_stored_weights(model, self.include, self.exclude, self.linear)
        notes = f" Skipped, having no two filters on the same channels: {listing(unpaired, 4)}." if unpaired else ""
        problem = f"Cannot edit the filters of {listing(unreachable, 200)}: they are not plain, pruned or normed convs."
        if not self._layers:
            raise ValueError(
                f"{type(model).__name__} has no conv to orthogonalize.{notes}{f' {problem}' if unreachable else ''} "
                "Check include and exclude, or pass linear=True to take Linear layers."
            )
        if self._announced != (len(self._layers), unreachable):
            self._announced = (len(self._layers), unreachable)
            groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
            learning = {id(weight) for group in groups for weight in group["params"] if weight.requires_grad}
            if idle := sum(id(layer.parameter) not in learning for layer in self._layers):
                notes = f" {idle} of them are frozen or in no optimizer, and are left alone while that lasts.{notes}"
            rank_zero_info(f"FilterOrthogonalizationCallback: orthogonalizing {len(self._layers)} layers.{notes}")
            if unreachable and trainer.is_global_zero:
                warnings.warn(f"{problem} List them in exclude= to accept that.", stacklevel=2)
