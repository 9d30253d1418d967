"""Train with every conv's filters turned by a new random angle for each batch."""

import random
import warnings
from collections.abc import Sequence
from typing import Any, override

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_rotreg import checks
from lightning_rotreg.callbacks.base import Callback
from lightning_rotreg.checks import LAST_TWO, Patterns, Plane
from lightning_rotreg.layers import find_convs, require_rotatable, summarize, warn_unsupported
from lightning_rotreg.matrices import Method
from lightning_rotreg.patching import RotatedConvs
from lightning_rotreg.record import CHECKPOINT_KEY, Settings, stated, trained_with, write_record
from lightning_rotreg.rotation import Orientation


class WeightRotationCallback(Callback):
    """Rotate the filters of all convs by one random angle per training batch.

    The stored weights are never rotated, so validation, checkpoints and the model after ``fit`` are upright.

    Args:
        max_angle: Angles are uniform in [-max_angle, max_angle] degrees. 180 or more is the full circle.
        method: ``"harmonic"`` keeps filters sharp at every angle. ``"bilinear"`` is the paper's interpolation.
        include: Glob patterns on module names. Only convs in these modules are rotated. Default: all.
        exclude: Glob patterns on the names of modules to leave upright, such as a teacher.
        seed: Seed of the angles. Default: torch's seed, as ``seed_everything`` sets it.
        angles: Draw from these angles, in place of a range.
        flip: Also mirror the filters in half of the batches. Not for labels that tell left from right.
        plane: The two axes that 3D convs turn in, out of -3, -2 and -1.

    Attributes:
        angle: The angle of the current training batch.
        flipped: Whether the current training batch is mirrored.
    """

    def __init__(
        self,
        *,
        max_angle: float = 180.0,
        method: Method = "harmonic",
        include: Patterns = None,
        exclude: Patterns = None,
        seed: int | None = None,
        angles: Sequence[float] | None = None,
        flip: bool = False,
        plane: Plane = LAST_TWO,
    ) -> None:
        super().__init__()
        span = {"angles": angles, "max_angle": None if max_angle == 180 else checks.finite("max_angle", max_angle)}
        self.settings = Settings(
            **stated(**span, include=include, exclude=exclude), method=method, flip=flip, plane=plane
        )
        self.seed = None if seed is None else checks.whole("seed", seed, minimum=0)
        self.angle = 0.0
        self.flipped = False
        self._stream = 0
        self._batches = 0
        self._convs: RotatedConvs | None = None
        self._audit_due = False

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._refuse_twin(trainer, WeightRotationCallback)
        if stage == "fit" and trainer.global_step == 0:
            self._stream = torch.initial_seed() if self.seed is None else self.seed
            self._batches = 0

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._convs = None
        self._find_layers(trainer, pl_module)
        trained_with[pl_module] = self.settings
        batch_norm = any(isinstance(part, _BatchNorm) and part.track_running_stats for part in pl_module.modules())
        blurred = self.settings.method == "bilinear" and any(angle % 90 for angle in self.settings.angles or [1])
        if blurred and batch_norm and trainer.is_global_zero:
            warnings.warn(
                "method='bilinear' blurs filters, so BatchNorm's running statistics will not fit the upright model "
                "that is validated and saved. Evaluate with MultiOrientationTTA, or run "
                "torch.optim.swa_utils.update_bn after training, or use method='harmonic'.",
                stacklevel=2,
            )

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # FSDP loads a checkpoint, and so its record, after on_fit_start.
        trained_with[pl_module] = self.settings

    @override
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # Fine-tuning and pruning callbacks may have changed the model.
        self._find_layers(trainer, pl_module)

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._convs is not None
        # A generator of its own for each batch: a resume continues the angles, and the user's stream is untouched.
        draw = random.Random(f"{self._stream}/{trainer.global_rank}/{self._batches}")
        self.angle = self._draw_angle(draw)
        self.flipped = self.settings.flip and draw.random() < 0.5
        self._batches += 1
        self._batch.close()
        # The patches stay on through backward, where activation checkpointing runs the convs again.
        self._batch.enter_context(self._convs.at(Orientation(self.angle, self.settings.method, self.flipped)))
        if self._audit_due:
            self._audit_due = False
            self._batch.enter_context(torch.compiler.set_stance("force_eager"))
            self._batch.enter_context(self._convs.audited())

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._batch.close()

    # A -1 from the module's on_train_batch_start skips on_train_batch_end. One of these two comes next.
    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._batch.close()

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._batch.close()

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._batch.close()
        self._convs = None

    @override
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not in state_dict, which would make every later test ask for this callback.
        write_record(checkpoint, trained_with.get(pl_module, self.settings), self._stream, self._batches)

    @override
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._adopt_record(pl_module, checkpoint)
        if record := checkpoint.get(CHECKPOINT_KEY):
            self._stream = record["seed"] if self.seed is None else self.seed
            self._batches = record["batches"]

    def _draw_angle(self, draw: random.Random) -> float:
        angles, limit = self.settings.angles, self.settings.max_angle
        return draw.choice(angles) if angles else draw.uniform(-limit, limit)

    def _find_layers(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        layers = find_convs(model, self.settings.include, self.settings.exclude, self.settings.plane)
        if self._convs and [layer.module for layer in layers] == [layer.module for layer in self._convs.layers]:
            return
        require_rotatable(model, layers)
        self._convs, self._audit_due = RotatedConvs(layers), True
        if trainer.is_global_zero:
            warn_unsupported(layers)
        rank_zero_info(f"WeightRotationCallback: rotating {summarize(layers)}.")
