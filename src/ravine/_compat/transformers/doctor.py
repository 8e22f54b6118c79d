"""The Doctor as a callback for transformers' Trainer and the trainers built on it."""

import functools
import os
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ravine._advice.doctor.callback import DoctorCallback


class TrainerDoctor(DoctorCallback, TrainerCallback):
    def __init__(self, trainer: Trainer, page: str | os.PathLike[str] | None) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(f"trainer_callback needs the Trainer itself, not {type(trainer).__name__}.")
        if trainer.is_deepspeed_enabled:
            raise ValueError(
                "DeepSpeed flattens the tensors that the Doctor compares. Diagnose a short run without it."
            )
        super().__init__(page)
        self._trainer: Any = trainer
        self._is_listening = False

    def _listen_for_losses(self) -> None:
        """Trainer shows callbacks only an average every `logging_steps`, with NaN filtered out."""
        training_step = self._trainer.training_step

        @functools.wraps(training_step)
        def listening(*args: Any, **kwargs: Any) -> Tensor:
            loss: Tensor = training_step(*args, **kwargs)
            self._add_loss(loss)
            return loss

        self._trainer.training_step, self._is_listening = listening, True

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._begin(self._trainer.optimizer, self._trainer.model)
        if not self._is_listening:
            self._listen_for_losses()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._end_step()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._end(state.is_world_process_zero)
