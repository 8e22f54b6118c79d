"""A callback for Lightning, for a config to name."""

from typing import Any, Literal

import torch

from ravine._compat.averaging import keep_average_in_saves, set_mode
from ravine._compat.building import page_of, step_size, watch_for_left_out
from ravine._compat.lightning.doctor import LightningDoctor
from ravine._config.choices import parse_doctor


class LightningCallback(LightningDoctor):
    """Logs the effective lr and the gradient norm, and warns of parameters that are in no group.

    It also switches a schedule-free optimizer to its average for validation, checkpoints and the end of
    training, which Lightning does not do by itself.

    Args:
        doctor: True prints the Doctor's report at the end; a file name ending in .html also saves its page.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(callbacks=[ravine.LightningCallback(doctor=True)], logger=False)
    """

    def __init__(self, doctor: bool | str = False) -> None:
        self._wanted = parse_doctor(doctor)
        super().__init__(page_of(self._wanted))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if len(trainer.optimizers) == 1:
            watch_for_left_out(trainer.optimizers[0], pl_module)
        for optimizer in trainer.optimizers:
            keep_average_in_saves(optimizer, pl_module)
        if self._wanted:
            super().on_train_start(trainer, pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        _set_mode(trainer, "train")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _set_mode(trainer, "eval")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        _set_mode(trainer, "eval")
        super().on_train_end(trainer, pl_module)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        every = trainer.log_every_n_steps
        if not (trainer.loggers and every) or (trainer.global_step + 1) % every:
            return
        params = (param for group in optimizer.param_groups for param in group["params"])
        norm: Any = torch.nn.utils.get_total_norm([param.grad for param in params if param.grad is not None])
        metrics = step_size(optimizer) | {"grad_norm": float(getattr(norm, "full_tensor", lambda: norm)())}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)


def _set_mode(trainer: Any, mode: Literal["train", "eval"]) -> None:
    for optimizer in trainer.optimizers:
        set_mode(optimizer, mode)
