"""How many bytes of state a name keeps for each weight, as a step would lay them out."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ravine._compiler.expr import Space, Stored, is_4_bit
from ravine._compiler.program import Stage
from ravine._config.dialects import names_of
from ravine._config.factory import create
from ravine._config.names import find_recipe
from ravine._config.recipes import FUSED
from ravine._optimizer.optimizer import RuleOptimizer
from ravine._runtime.layout import Layout, torch_dtype

# Large matrices hold nearly all the weights of a model whose memory matters.
_MATRIX = (4096, 4096)
_FUSED_MATRIX, _FUSED_STEPS = (256, 512), 7
_FORMAT_BITS = {"8bit": 8, "4bit": 4}


@dataclass(frozen=True)
class Footprint:
    defaults: dict[str, Any]
    state_bytes: float
    # The states that keep more bits than the format asks for, with their bits.
    wider: dict[str, int]


def on_a_matrix(name: str, dtype: torch.dtype, **options: Any) -> tuple[RuleOptimizer, Layout]:
    is_fused = find_recipe(name, names_of(options.get("dialect"))).rule is FUSED.rule
    shape, device = (_FUSED_MATRIX, "cpu") if is_fused else (_MATRIX, "meta")
    weight = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
    with warnings.catch_warnings(action="ignore"):
        optimizer: Any = create(name, [weight], **options)
    if is_fused:  # Its kernels are known only once it has stepped.
        getattr(optimizer, "train", lambda: None)()
        for _ in range(_FUSED_STEPS):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        return optimizer, optimizer._fusion.planner.plan.members[0].layout
    return optimizer, optimizer._layout(weight)


def bytes_per_element(arrays: Iterable[Stored]) -> float:
    """Rows, columns and other statistics count as nothing."""
    full = (array for array in arrays if array.space is Space.ELEMENTS)
    return sum((0.5 if is_4_bit(each.dtype) else torch_dtype(each).itemsize) / each.span for each in full)


def accessed(stage: Stage, *operations: str) -> list[Stored]:
    return [stage.arrays[index] for each in operations for index in dict.fromkeys(stage.kernel.targets(each))]


def bytes_moved(layout: Layout) -> float:
    return sum(bytes_per_element(accessed(stage, "load", "store")) for stage in layout.program.stages)


def footprint(name: str, dtype: torch.dtype, dialect: str | None = None, **options: Any) -> Footprint:
    optimizer, layout = on_a_matrix(name, dtype, dialect=dialect, **options)
    group = optimizer.param_groups[0]
    bits = {
        array.name.removesuffix("_codes"): 4 if is_4_bit(array.dtype) else 8 * torch_dtype(array).itemsize
        for part in layout.parts
        for array in part.program.arrays
        if array.space is Space.ELEMENTS and array.span == 1
    }
    wider = {
        state: width for state, width in bits.items() if width > _FORMAT_BITS.get(group["state_format"], 64)
    }
    return Footprint(optimizer.defaults, layout.state_bytes() / math.prod(_MATRIX), wider)


def state_bytes(name: str, model: nn.Module, **options: Any) -> tuple[str, int]:
    """The state format, and the bytes of state for this model's trainable parameters."""
    with warnings.catch_warnings(action="ignore"):
        optimizer = create(name, model, **options)
    total = 0
    for group in optimizer.param_groups:
        trainable = [param for param in group["params"] if param.requires_grad]
        counts = Counter((param.shape, param.dtype) for param in trainable)
        for kind, param in {(param.shape, param.dtype): param for param in trainable}.items():
            total += counts[kind] * optimizer._layout(param).state_bytes()
    return optimizer.defaults.get("state_format", "auto"), total
