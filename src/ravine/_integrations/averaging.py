"""A schedule-free optimizer's result is the average, which the weights hold only after `eval()`."""

import weakref
from typing import Any

from torch import nn

from ravine._integrations.building import unwrapped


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
    if hasattr(own := unwrapped(optimizer), "eval"):
        model.register_state_dict_pre_hook(_ToAverage(own))
        model.register_load_state_dict_pre_hook(_ToAverage(own))
