"""A callback for Composer, which llm-foundry finds under the name `ravine`."""

from typing import Any

import torch
from composer.core import Callback

from ravine._advice.doctor.callback import DoctorCallback
from ravine._compat.building import page_of, step_size, watch_for_left_out
from ravine._config.choices import parse_doctor


class ComposerCallback(DoctorCallback, Callback):  # type: ignore[misc]
    """Logs the effective lr, warns of parameters that are left out and, with `doctor`, runs the Doctor."""

    def __init__(self, doctor: bool | str = False) -> None:
        self._wanted = parse_doctor(doctor)
        super().__init__(page_of(self._wanted))

    def fit_start(self, state: Any, logger: Any) -> None:
        watch_for_left_out(state.optimizers[0], state.model)
        if self._wanted:
            self._begin(state.optimizers[0], state.model)

    def after_train_batch(self, state: Any, logger: Any) -> None:
        logger.log_metrics(step_size(state.optimizers[0]))

    def batch_end(self, state: Any, logger: Any) -> None:
        if self._wanted:
            self._add_loss(torch.as_tensor(state.total_loss_dict["loss/train/total"]))
            self._end_step()

    def fit_end(self, state: Any, logger: Any) -> None:
        self._end()
