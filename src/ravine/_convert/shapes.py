"""No checkpoint records its parameters' shapes, so each gets the one shape that its state fits."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_Shape = tuple[int, ...]
_PASS_WEIGHTS = "Pass the model's weights with --weights"


def _dtype(tensors: Mapping[str, Tensor], weight: Tensor | None, state_format: str | None) -> torch.dtype:
    """One for which no state loses precision. A schedule-free `z` is saved according to the true one."""
    if weight is not None and (not tensors or "z" in tensors):
        return weight.dtype
    if "weight_residual" in tensors:
        return torch.bfloat16
    if state_format == "bf16":  # Such state says nothing of the weight's dtype.
        tensors = {key: x for key, x in tensors.items() if key == "z" or x.dtype != torch.bfloat16}
    floats = [
        x for key, x in tensors.items() if x.is_floating_point() or x.is_complex() if "_scales" not in key
    ]
    return max((x.dtype for x in floats), key=lambda dtype: dtype.itemsize, default=torch.float32)


def _guesses(tensors: Mapping[str, Tensor], is_4_bit: bool) -> set[_Shape]:
    shapes = {tuple(tensor.shape) for tensor in tensors.values()}
    for key, tensor in tensors.items():
        if is_4_bit and key.endswith("_codes"):
            shapes.add((*tensor.shape[:-1], 2 * tensor.shape[-1]))
        if (columns := tensors.get(key.replace("_row", "_col"), tensor)) is not tensor:
            shapes.add((*tensor.shape, columns.shape[-1]))
    return shapes


class StandIns:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        """Takes the model's tensors by each ending of their names."""
        self._weights, self._shapes = weights, {tuple(weight.shape) for weight in weights.values()}
        self._found: dict[Any, _Shape] = {}

    def find(
        self, name: Any, state: Mapping[str, Any], state_format: str | None, refusal: Callable[[Tensor], Any]
    ) -> Tensor:
        """A parameter without memory. `refusal` gives the error, if any, of loading the state for one."""
        tensors = {key: x for key, x in state.items() if isinstance(x, Tensor) and key != "step"}
        one = torch.zeros((), dtype=_dtype(tensors, weight := self._weights.get(str(name)), state_format))
        is_4_bit = state_format == "4bit"
        if not tensors or (weight is not None and not refusal(one.expand(weight.shape))):
            return one.expand((1, 1) if weight is None else weight.shape)
        if (kind := (is_4_bit, *((key, x.shape, x.dtype) for key, x in tensors.items()))) not in self._found:
            guesses = _guesses(tensors, is_4_bit := is_4_bit and any("_codes" in key for key in tensors))
            known = [shape for shape in sorted(self._shapes) if not refusal(one.expand(shape))]
            fitting = known or [shape for shape in sorted(guesses) if not refusal(one.expand(shape))]
            remedy = "Convert it in Python, where the model is known" if known else _PASS_WEIGHTS
            if len(fitting) > 1:
                raise ValueError(f"The state of parameter {name!r} fits the shapes {fitting[:4]}. {remedy}.")
            if not fitting:
                error = str(refusal(one.expand(max(guesses, key=math.prod))))
                raise ValueError(
                    f"The state of {name!r} fits no known shape. {remedy}." if "shape" in error else error
                )
            if is_4_bit and not known:
                raise ValueError(f"4-bit state does not show the shape of parameter {name!r}. {remedy}.")
            self._found[kind] = fitting[0]
        return one.expand(self._found[kind])
