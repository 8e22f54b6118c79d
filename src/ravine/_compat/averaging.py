"""A schedule-free optimizer's result is the average, which the weights hold only after `eval()`."""

import weakref
from typing import Any, Literal

from torch import nn

from ravine._compat.building import unwrapped


def is_schedule_free(optimizer: Any) -> bool:
    """By the convention that trainers follow, which covers fused optimizers and users' rules too."""
    return hasattr(optimizer, "eval")


def set_mode(optimizer: Any, mode: Literal["train", "eval"]) -> None:
    if is_schedule_free(inner := unwrapped(optimizer)):
        getattr(inner, mode)()


class _ToAverage:
    """A copy of the model gets an idle one, and stays picklable."""

    def __init__(self, optimizer: Any = None) -> None:
        self._optimizer = optimizer and weakref.ref(optimizer)

    def __call__(self, *_: Any) -> None:
        if optimizer := self._optimizer and self._optimizer():
            optimizer.eval()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ToAverage, ()


def keep_average_in_saves(optimizer: Any, model: nn.Module) -> None:
    """For trainers that call `train()` before each step. Weights are saved and loaded as averages."""
    if is_schedule_free(inner := unwrapped(optimizer)):
        model.register_state_dict_pre_hook(_ToAverage(inner))
        model.register_load_state_dict_pre_hook(_ToAverage(inner))
