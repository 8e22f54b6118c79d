"""The Doctor for a trainer that has no callbacks: it takes each loss from the call of `backward()`."""

import atexit
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ravine._advice.doctor.callback import DoctorCallback

_watching: list["_Unattended"] = []


class _Unattended(DoctorCallback):
    def __init__(self, optimizer: Optimizer, model: nn.Module, page: str | None) -> None:
        super().__init__(page)
        self._begin(optimizer, model)
        self._hook = optimizer.register_step_post_hook(lambda *_: self._end_step())
        self._backward: Any = Tensor.backward
        self._scale: Any = torch.amp.GradScaler.scale
        self._has_losses = False
        self._unscaled: Tensor | None = None

        @functools.wraps(self._scale)
        def scale(scaler: Any, outputs: Any) -> Any:
            self._unscaled = outputs.detach() if isinstance(outputs, Tensor) else None
            return self._scale(scaler, outputs)

        @functools.wraps(self._backward)
        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            if loss.numel() == 1:
                self._add_loss(loss if self._unscaled is None else self._unscaled)
                self._unscaled, self._has_losses = None, True
            return self._backward(loss, *args, **kwargs)

        Tensor.backward, torch.amp.GradScaler.scale = backward, scale  # type: ignore[method-assign, assignment]

    def stop(self) -> None:
        Tensor.backward, torch.amp.GradScaler.scale = self._backward, self._scale  # type: ignore[method-assign]
        self._hook.remove()
        self._end(self._has_losses)


@atexit.register
def finish() -> None:
    while _watching:
        _watching.pop().stop()


def watch(optimizer: Optimizer, model: nn.Module, page: str | None) -> None:
    """Reports when the program ends, or when another optimizer is watched."""
    finish()
    _watching.append(_Unattended(optimizer, model, page))
    if page:
        # Imports that start threads or register handlers fail once Python has begun to exit.
        import ravine._advice.doctor.page  # noqa: F401
