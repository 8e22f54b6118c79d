"""The parameters that the benchmark steps."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ravine._demo.text import ByteGPT, text_task

Shapes = list[tuple[int, ...]]
# Weights, gradients and state of ravine, the baseline and two peers, and their temporaries.
_BYTES_FOR_EACH_WEIGHT = 100
_SMALL = (8, 16)  # next to no arithmetic, which leaves the host's time
_SHARE_OF_EXPERTS_USED = 0.7


def _gpt(width: int, layers: int) -> Shapes:
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer: Shapes = [*matrices, *[(columns,) for _, columns in matrices], *[(width,)] * 4]
    return [(50257, width), (1024, width), *layer * layers, (width,), (width,)]


def _llama(width: int, inner: int, layers: int) -> Shapes:
    attention = [(width, width), (width // 4, width), (width // 4, width), (width, width)]
    layer: Shapes = [*attention, (inner, width), (inner, width), (width, inner), (width,), (width,)]
    return [(32000, width), *layer * layers, (width,)]


def _convolutions(widths: tuple[int, ...], blocks: int) -> Shapes:
    """A block has a 3 x 3, a widening 1 x 1, a depthwise and a narrowing 1 x 1. Each has a norm."""
    kernels: Shapes = [(widths[0], 3, 3, 3)]
    for width in widths:
        wide = 4 * width
        kernels += [(width, width, 3, 3), (wide, width, 1, 1), (wide, 1, 3, 3), (width, wide, 1, 1)] * blocks
    return [shape for kernel in kernels for shape in (kernel, kernel[:1], kernel[:1])]


MODELS: dict[str, Shapes] = {
    "1b": _gpt(2048, 18),
    "350m": _gpt(1024, 24),
    "gpt2": _gpt(768, 12),  # 124M weights
    "30m": _gpt(384, 6),
    "tiny": _gpt(64, 2)[1:],
}
SHAPES: dict[str, Shapes] = {
    **MODELS,
    # Two of GPT-2's twelve blocks, without the embeddings: what the matrix rules take.
    "hidden": [shape for shape in _gpt(768, 2)[2:] if len(shape) == 2],
    "llama": _llama(1024, 2816, 6),  # 100M weights
    **dict.fromkeys(("conv", "conv, channels_last"), _convolutions((64, 128, 256, 512), 4)),  # 24M
    # 26M weights
    "ragged": [(10007, 771), *[(2311, 771), (771, 2311), (771, 771), (1001, 333), (2311,), (771,)] * 4],
    "lora": [(16, 768), (768, 16)] * 250,
    "lora, 10x tensors": [(16, 768), (768, 16)] * 2500,
    "lora, 10x weights": [(160, 768), (768, 160)] * 250,
    "sparse": [(200_000, 64)],
    "host": [_SMALL] * 1000,
    "host, 10 tensors": [_SMALL] * 10,
    "host, experts": [_SMALL] * 500,
    "host, whole iteration": [_SMALL] * 200,
}
# The width and depth of a GPT that learns the demo's text, and the shape of its batches.
_TRAINED = {"loop": (512, 4, 1, 32), "demo": (128, 2, 16, 64)}


def largest_model(free_bytes: int) -> str:
    sizes = {name: _BYTES_FOR_EACH_WEIGHT * sum(map(math.prod, shapes)) for name, shapes in MODELS.items()}
    return next((name for name, size in sizes.items() if size <= free_bytes), "tiny")


class Workload(NamedTuple):
    params: list[Tensor]
    before_step: Callable[[], object] = lambda: None


def _trained(width: int, layers: int, batch_size: int, context: int, like: Tensor) -> Workload:
    """Each step meets new gradients, a used cache and torch's spinning threads."""
    model, task = ByteGPT(width, layers=layers).to(like), text_task(batch_size=batch_size, context=context)
    batches = iter(task.train_batches)

    def backward() -> None:
        model.zero_grad()
        task.loss(model, next(batches).to(like.device)).backward()

    return Workload(list(model.parameters()), backward)


def _route(params: list[Tensor], grads: list[Tensor | None], generator: random.Random) -> None:
    used = set(generator.sample(range(len(params)), round(_SHARE_OF_EXPERTS_USED * len(params))))
    for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
        param.grad = grad if index in used else None


def workload(shapes: str, dtype: torch.dtype, device: torch.device) -> Workload:
    if shapes in _TRAINED:
        return _trained(*_TRAINED[shapes], torch.empty(0, dtype=dtype, device=device))
    generator = torch.Generator(device).manual_seed(0)
    params: list[Tensor] = []
    for shape in SHAPES[shapes]:
        weight, grad = (torch.randn(shape, generator=generator, device=device) for _ in range(2))
        if shapes.endswith("channels_last") and len(shape) == 4:
            weight, grad = (each.to(memory_format=torch.channels_last) for each in (weight, grad))
        params.append(torch.nn.Parameter((0.02 * weight).to(dtype)))
        params[-1].grad = (1e-3 * grad).to(dtype)
    if shapes == "sparse":  # 512 rows, as an embedding's backward pass leaves them
        rows = torch.randint(len(params[0]), (1, 512), generator=generator, device=device)
        values = grad[:512].to(dtype)
        params[0].grad = torch.sparse_coo_tensor(rows, values, grad.shape, check_invariants=False)
    if shapes == "host, experts":
        return Workload(params, partial(_route, params, [param.grad for param in params], random.Random(0)))
    return Workload(params)


def iterate(optimizer: torch.optim.Optimizer) -> None:
    """A whole iteration, with passes so cheap that the optimizer's share is as large as it can be."""
    optimizer.zero_grad()
    torch.stack(optimizer.param_groups[0]["params"]).square().sum().backward()
    optimizer.step()
