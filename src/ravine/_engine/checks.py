"""Refuses tensors that no back end can update correctly."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from ravine._engine.layout import memory_order
from ravine._engine.memory import is_freed


def check_gradient(weight: Tensor, grad: Tensor, number: int) -> None:
    """For this rank's part of parameter `number`."""
    name = f"Parameter {number} (shape {tuple(weight.shape)})"
    if weight.layout is not torch.strided:
        raise TypeError(f"{name} is sparse. Make it dense; its gradient may stay sparse.")
    if (grad.shape, grad.device) != (weight.shape, weight.device):
        raise ValueError(
            f"{name} is on {weight.device}, but its gradient has shape {tuple(grad.shape)} and is on "
            f"{grad.device}. Move or replace them together."
        )
    if any(size > 1 and stride == 0 for size, stride in zip(weight.shape, weight.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded view, whose elements share memory. Clone it.")
    if any((tensor.is_meta and tensor.numel()) or is_freed(tensor) for tensor in (weight, grad)):
        raise ValueError(f"{name} or its gradient has no memory. Materialise it before the step.")


def check_no_overlap(weights: Mapping[int, Tensor]) -> None:
    """Two parameters over the same memory would be updated twice, by racing threads."""
    spans = sorted(
        (str(weight.device), weight.data_ptr(), weight.nbytes, number)
        for number, weight in weights.items()
        if weight.numel() and weight.data_ptr() and weight.permute(memory_order(weight)).is_contiguous()
    )
    for (device, start, size, one), (next_device, next_start, _, other) in itertools.pairwise(spans):
        if device == next_device and next_start < start + size:
            raise ValueError(
                f"Parameters {one} and {other} share memory, so it would be updated twice. "
                "Tie weights by giving both modules the same Parameter."
            )
