"""The parameters that the benchmark steps."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ravine._demo.text import BYTE_VALUES, ByteGPT, next_byte_loss

Shapes = list[tuple[int, ...]]
IN_A_LOOP = "loop"


def _gpt(width: int, layers: int) -> Shapes:
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer: Shapes = [*matrices, *[(columns,) for _, columns in matrices], *[(width,)] * 4]
    return [(50257, width), (1024, width), *layer * layers, (width,), (width,)]


SHAPES: dict[str, Shapes] = {
    "gpt2": _gpt(768, 12),  # 124M weights
    "1b": _gpt(2048, 18),
    "tiny": _gpt(64, 2)[1:],
    "lora": [(16, 768), (768, 16)] * 250,
    "lora, 10x tensors": [(16, 768), (768, 16)] * 2500,
    "lora, 10x weights": [(160, 768), (768, 160)] * 250,
    "host": [(16,)] * 1000,  # next to no arithmetic, which leaves the time spent around it
}


class Workload(NamedTuple):
    params: list[Tensor]
    before_step: Callable[[], object] = lambda: None


def _backward(model: torch.nn.Module, batch: Tensor) -> None:
    model.zero_grad()
    next_byte_loss(model, batch).backward()


def workload(shapes: str, dtype: torch.dtype, device: torch.device) -> Workload:
    generator = torch.Generator(device).manual_seed(0)
    if shapes == IN_A_LOOP:  # Each step meets new gradients, a used cache and torch's spinning threads.
        model = ByteGPT(width=512, layers=4).to(device, dtype)
        batch = torch.randint(BYTE_VALUES, (1, 33), generator=generator, device=device)
        return Workload(list(model.parameters()), partial(_backward, model, batch))
    params: list[Tensor] = []
    for shape in SHAPES[shapes]:
        weight, grad = (torch.randn(shape, generator=generator, device=device) for _ in range(2))
        params.append(torch.nn.Parameter((0.02 * weight).to(dtype)))
        params[-1].grad = (1e-3 * grad).to(dtype)
    return Workload(params)
