"""Evaluate with the mean prediction over many weight rotations."""

import warnings
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Self, override

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_rotreg import checks
from lightning_rotreg.callbacks.base import Callback
from lightning_rotreg.callbacks.weight_rotation import WeightRotationCallback
from lightning_rotreg.checks import Patterns, Plane
from lightning_rotreg.ensemble.agreement import AgreementMonitor
from lightning_rotreg.ensemble.engine import Ensemble, Options
from lightning_rotreg.ensemble.interception import Interceptor
from lightning_rotreg.ensemble.orientations import DEFAULT_COUNT
from lightning_rotreg.ensemble.reductions import Reduction
from lightning_rotreg.ensemble.uncertainty import Reading, collect_uncertainty
from lightning_rotreg.layers import summarize, warn_unsupported
from lightning_rotreg.matrices import Method
from lightning_rotreg.record import Settings, load_record, stated, trained_with


class MultiOrientationTTA(Callback):
    """In ``test`` and ``predict``, make the model's call return its merged prediction over many weight rotations.

    The step runs once, so the losses and metrics that it logs are the ensemble's. Arguments left at None follow what
    the model was trained with.

    Args:
        num_orientations: How many evenly spread angles to use.
        angles: The angles themselves, in place of a count and a range.
        max_angle: Spread the angles over [-max_angle, max_angle] degrees. 180 or more is the full circle.
        method: ``"harmonic"`` or ``"bilinear"``.
        reduction: ``"mean"``, ``"median"`` or ``"max"`` of the outputs; the mean of ``"softmax"`` or ``"sigmoid"``
            probabilities, returned as log-probabilities or logits; or a function of the stacked outputs.
        target: Dotted name of the module or method that makes the whole prediction. Default: the outermost call.
        include: Glob patterns on module names. Only convs in these modules are rotated.
        exclude: Glob patterns on the names of modules to leave upright.
        flip: Also run each angle mirrored, which doubles the passes.
        plane: The two axes that 3D convs turn in, out of -3, -2 and -1.
        validation: Use TTA in validation too.
        uncertainty: Measure disagreement for `uncertainty_of`, reading outputs as ``"softmax"`` or ``"sigmoid"``
            logits, as ``"probabilities"``, or as a ``"regression"``.
        keep_views: Keep each orientation's output for `uncertainty_of`.
        fast: Use the tuned passes where they give the same answer.

    Attributes:
        uncertainties: After ``predict`` with ``uncertainty`` or ``keep_views``, one entry for each call of the model,
            shaped like its output, with an `Uncertainty` in place of each float tensor.
    """

    def __init__(
        self,
        *,
        num_orientations: int = DEFAULT_COUNT,
        angles: Sequence[float] | None = None,
        max_angle: float | None = None,
        method: Method | None = None,
        reduction: Reduction = "mean",
        target: str | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        flip: bool | None = None,
        plane: Plane | None = None,
        validation: bool = False,
        uncertainty: Reading | None = None,
        keep_views: bool = False,
        fast: bool = True,
    ) -> None:
        super().__init__()
        given = stated(
            angles=angles, max_angle=max_angle, method=method, include=include, exclude=exclude, flip=flip, plane=plane
        )
        self.options = Options(num_orientations, reduction, uncertainty, keep_views, fast, given)
        if target is not None and not isinstance(target, str):
            raise ValueError(f"target must be a dotted name, such as 'model.predict', got a {type(target).__name__}.")
        self.target = target
        self.validation = checks.switch("validation", validation)
        self.uncertainties: list[Any] = []
        self._record: Settings | None = None
        self._interceptor: Interceptor | None = None
        self._monitor = AgreementMonitor()
        self._said: set[str] = set()

    @classmethod
    def from_checkpoint(cls, path: str | PathLike[str], *, weights_only: bool = True, **options: Any) -> Self:
        """Follow a checkpoint's training record, for a model from ``load_from_checkpoint``."""
        callback = cls(**options)
        callback._record = load_record(path, weights_only)
        return callback

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._refuse_twin(trainer, MultiOrientationTTA)
        self._said.clear()

    @override
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._adopt_record(pl_module, checkpoint)

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # A wrong pattern or target should not wait until training is over.
        ensemble = Ensemble(pl_module, self.options, self._trained(trainer, pl_module), "", warn=False)
        Interceptor(pl_module, ensemble, self.target, lambda *call: None)

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self.validation:
            self._start(trainer, pl_module)

    @override
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, pl_module)

    @override
    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self.uncertainties = []
        self._start(trainer, pl_module)

    def _start_batch(self, *args: Any, **kwargs: Any) -> None:
        if self._interceptor is not None:
            # Compiled code would be compiled again for the patches, and would hide its calls from them.
            self._batch.enter_context(torch.compiler.set_stance("force_eager"))
            self._batch.enter_context(self._interceptor.step())

    def _end_batch(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._batch.close()
        if self._interceptor is not None and self._interceptor.merged is None and self._first_time("idle"):
            warnings.warn(
                "MultiOrientationTTA did nothing in this batch: the step called neither target nor a submodule that "
                "holds a rotated conv. A net kept in a plain list, or a bound method saved earlier, is out of reach.",
                stacklevel=2,
            )
        for agreement, samples in self._monitor.take():
            pl_module.log("tta_agreement", agreement, batch_size=samples, sync_dist=True)

    def _end(self, *args: Any, **kwargs: Any) -> None:
        self._batch.close()
        if self._interceptor is not None:
            self._interceptor.ensemble.release()
        self._interceptor = None

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_end = on_predict_end = _end

    @override
    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()
        if trainer.is_global_zero:
            self._monitor.warn_if_low()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._end()

    def _trained(self, trainer: Any, model: pl.LightningModule) -> Settings | None:
        sibling = next((c.settings for c in trainer.callbacks if isinstance(c, WeightRotationCallback)), None)
        if trainer.state.fn == "fit":
            return self._record or sibling or trained_with.get(model)
        return self._record or trained_with.get(model) or sibling

    def _start(self, trainer: Any, model: pl.LightningModule) -> None:
        speak = self._first_time("start") and trainer.is_global_zero
        ensemble = Ensemble(model, self.options, self._trained(trainer, model), "MultiOrientationTTA", speak)
        if speak:
            warn_unsupported(ensemble.layers)
        self._monitor = AgreementMonitor()
        collect = trainer.predicting and trainer.predict_loop.return_predictions

        def run(label: str, predict: Callable[..., Tensor], args: Any, kwargs: Any) -> Any:
            if self._first_time(label):
                rank_zero_info(
                    f"MultiOrientationTTA: merging {label} over {len(ensemble.orientations)} orientations, "
                    f"rotating {summarize(ensemble.layers)}."
                )
            merger = ensemble.run(predict, args, kwargs, count_votes=trainer.testing)
            output = merger.result()
            self._monitor.add(merger.votes)
            if collect and (self.options.uncertainty or self.options.keep_views):
                self.uncertainties.append(collect_uncertainty(output))
            return output

        self._interceptor = Interceptor(model, ensemble, self.target, run)

    def _first_time(self, topic: str) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new
