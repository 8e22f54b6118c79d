"""Refuses tensors that no back end can update correctly."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import is_capturing
from ravine._backends.fingerprints.portable import is_freed
from ravine._runtime.layout import Layout, memory_order
from ravine._runtime.plain import as_real, holds_its_values, is_plain, plain_copy
from ravine._runtime.sparse import check_indices
from ravine._torch import is_fake, is_recorded

# Elsewhere, as on MPS, `data_ptr()` is a buffer's handle plus an offset, and handles lie close together.
_DEVICES_WITH_ADDRESSES = ("cpu", "cuda", "xpu")


def check_not_capturing(
    device: torch.device, reason: str = "it would create state or compile kernels"
) -> None:
    """What sets a step up would be repeated by every replay."""
    if is_capturing(device.type):
        raise RuntimeError(
            f"This step cannot be captured in a CUDA graph: {reason}. Build the optimizer with "
            "capturable=True, and take an ordinary step with the same parameters and options first."
        )


def is_only_faked(params: Iterable[Tensor]) -> bool:
    return not is_recorded() and all(map(is_fake, params))


def check_alike(weight: Tensor, grad: Tensor, number: int) -> None:
    if (grad.shape, grad.device) != (weight.shape, weight.device):
        raise ValueError(
            f"Parameter {number} (shape {tuple(weight.shape)}) is on {weight.device}, but its gradient has "
            f"shape {tuple(grad.shape)} and is on {grad.device}. Move or replace them together."
        )


def _check_memory(tensor: Tensor, name: str) -> None:
    if (tensor.is_meta and tensor.numel()) or is_freed(tensor):
        raise ValueError(f"{name} or its gradient has no memory. Materialise it before the step.")


def usable_weight(weight: Tensor, layout: Layout, number: int) -> Tensor:
    """This rank's part of parameter `number`, or a copy that kernels can use."""
    name = f"Parameter {number} (shape {tuple(weight.shape)})"
    if any(size > 1 and stride == 0 for size, stride in zip(weight.shape, weight.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded view, whose elements share memory. Clone it.")
    if weight.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode, and cannot change outside it. Clone it.")
    _check_memory(weight, name)
    return plain_copy(weight, name, to_write_back=True) if layout.is_staged else weight


def usable_gradient(grad: Tensor, weight: Tensor, layout: Layout, number: int) -> Tensor:
    """The same for its gradient, which is made dense."""
    name = f"Parameter {number} (shape {tuple(weight.shape)})"
    check_alike(weight, grad, number)
    if grad.is_sparse and grad.is_cpu:
        check_indices(grad, number)
    grad = grad if grad.layout is torch.strided else grad.to_dense()
    _check_memory(grad, name)
    if layout.is_fusable:
        is_usable = is_plain(grad) and layout.lies_like_the_weight(as_real(grad))
    else:
        is_usable = holds_its_values(grad)
    return grad if is_usable else plain_copy(grad, f"The gradient of p{name[1:]}", like=weight)


class Footprints:
    """Where each checked parameter lies. Two in the same memory would be updated by racing threads."""

    def __init__(self, count: int) -> None:
        self._memories: dict[Any, int] = {}
        self._spans = np.zeros((count, 3), np.int64)  # which memory, start and end

    def note(self, place: int, weight: Tensor) -> None:
        start, memory = weight.data_ptr(), (weight.device, 0)
        is_dense = start and weight.permute(memory_order(weight)).is_contiguous()
        if weight.device.type not in _DEVICES_WITH_ADDRESSES:
            memory = weight.device, start - int(weight.storage_offset()) * weight.itemsize
        number = self._memories.setdefault(memory, len(self._memories))
        self._spans[place] = number, start, start + (weight.nbytes if is_dense else 0)

    def overlaid(self, stepping: Container[int], number_of: Callable[[int], int]) -> list[int]:
        """Forgets and gives those not `stepping` that overlap another: they may have moved since."""
        forgotten: list[int] = []
        while True:
            memory, start, end = self._spans.T
            order = np.flatnonzero(start < end)
            order = order[np.lexsort((start[order], memory[order]))]
            one, other = order[:-1], order[1:]
            clashes = np.flatnonzero((memory[one] == memory[other]) & (start[other] < end[one]))
            if not len(clashes):
                return forgotten
            for pair in zip(one[clashes].tolist(), other[clashes].tolist(), strict=True):
                if not (idle := [place for place in pair if place not in stepping]):
                    raise ValueError(
                        f"Parameters {number_of(pair[0])} and {number_of(pair[1])} share memory, so it would "
                        "be updated twice. Tie weights by giving both modules the same Parameter."
                    )
                self._spans[idle] = 0
                forgotten += idle
