"""Notices a loop that clips gradients which `step_in_backward()` has already used and freed."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ravine._compat.callers import frames

_CLIPPING = ("clip_grad_norm_", "clip_grad_value_")  # torch's, and those of accelerate and others
_ONLY_MEASURES = 1e6  # Trainers pass so large a limit to get the norm for their logs.
_grad: Any = Tensor.grad


class _Freed(nn.Parameter):
    """clip_grad_norm_ ignores parameters whose .grad is None, so we detect it by its read of .grad."""

    __slots__ = ()

    @property
    def grad(self) -> Any:
        for frame in (each for each in frames() if each.f_code.co_name in _CLIPPING):
            if (
                float(frame.f_locals.get("max_norm", frame.f_locals.get("clip_value", "inf")))
                < _ONLY_MEASURES
            ):
                raise RuntimeError(
                    "These gradients cannot be clipped: step_in_backward() has already applied them. Use the "
                    "plain step, or turn clipping off (max_grad_norm=0 in Trainer's arguments)."
                )
        return _grad.__get__(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        _grad.__set__(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copy: nn.Parameter = nn.Parameter.__deepcopy__(self, memo)
        copy.__class__ = nn.Parameter
        return copy


class ClippingWatch:
    """Changes the parameters' class from their first update to the end of that step, and never again."""

    def __init__(self) -> None:
        self._watched: list[Tensor] = []
        self._is_over = False

    def watch(self, params: Iterable[Tensor]) -> None:
        for param in () if self._is_over else params:
            if type(param) is nn.Parameter:
                param.__class__ = _Freed
                self._watched.append(param)

    def stop(self) -> None:
        while self._watched:
            self._watched.pop().__class__ = nn.Parameter
            self._is_over = True
