"""The Doctor as a callback for Lightning."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ravine._advice.doctor.callback import DoctorCallback

# Lightning comes as two packages, and each refuses the other's callbacks.
if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback


class LightningDoctor(DoctorCallback, Callback):
    _steps_seen = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.optimizers:
            self._begin(trainer.optimizers[0], pl_module)
        self._steps_seen = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            self._add_loss(loss)
        if trainer.global_step != self._steps_seen:
            self._steps_seen = trainer.global_step
            self._end_step()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end(trainer.is_global_zero)
