"""Sees whether the gradient of one step is still there when the next one arrives."""

from torch import Tensor
from torch.utils.hooks import unserializable_hook


class CarryOver:
    """Made after a step. One backward pass that finds the gradient cleared is enough: in a GAN, or with
    accumulation, the others do not."""

    def __init__(self, param: Tensor) -> None:
        self._found: list[bool] = []

        @unserializable_hook  # type: ignore[untyped-decorator]
        def before_accumulation(_: Tensor) -> None:
            if all(self._found):
                self._found.append(param.grad is not None and bool(param.grad.any()))

        self._handle = param.register_hook(before_accumulation)

    def end(self) -> list[bool]:
        """Empty if no gradient has come."""
        self._handle.remove()
        return self._found[-1:]
