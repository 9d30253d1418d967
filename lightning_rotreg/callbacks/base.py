"""What the three callbacks share."""

from contextlib import ExitStack
from typing import Any, override

import lightning.pytorch as pl
import pytorch_lightning

from lightning_rotreg.record import read_record, trained_with


# Each of Lightning's two namespaces rejects the other's callbacks.
class Callback(pl.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback that changes the model for one batch at a time, through ``_batch``, and always undoes that."""

    def __init__(self) -> None:
        self._batch = ExitStack()

    def _refuse_twin(self, trainer: pl.Trainer, kind: type) -> None:
        callbacks: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(callback, kind) for callback in callbacks) > 1:
            raise ValueError(
                f"{kind.__name__} is in this Trainer twice. Keep one. With LightningCLI, an entry in the config file "
                "and a --trainer.callbacks+= flag each add one."
            )

    def _adopt_record(self, pl_module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        """The model now has this checkpoint's weights, so what it was trained with before no longer counts."""
        settings = read_record(checkpoint)
        if settings is None:
            trained_with.pop(pl_module, None)
        else:
            trained_with[pl_module] = settings

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Errors and Ctrl-C skip every other closing hook.
        self._batch.__exit__(type(exception), exception, None)
