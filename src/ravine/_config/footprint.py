"""How many bytes of state a name keeps for each weight, as the engine would lay them out."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ravine._config.factory import create
from ravine._engine.layout import torch_dtype
from ravine._expressions.expr import Space

# Large matrices hold nearly all the weights of a model whose memory matters.
_MATRIX = (4096, 4096)
_FORMAT_BITS = {"8bit": 8, "4bit": 4}


@dataclass(frozen=True)
class Footprint:
    defaults: dict[str, Any]
    state_bytes: float
    # The states that keep more bits than the narrow format asks for, with their bits.
    wider: dict[str, int]


def footprint(name: str, dtype: torch.dtype, dialect: str | None = None, **options: Any) -> Footprint:
    weight = torch.empty(_MATRIX, dtype=dtype, device="meta")
    with warnings.catch_warnings(action="ignore"):
        optimizer = create(name, [weight], dialect=dialect, **options)
    group = optimizer.param_groups[0]
    layout = optimizer._layout(weight, group)
    bits = {
        array.name.removesuffix("_codes"): 4 if array.dtype == "uint4" else 8 * torch_dtype(array).itemsize
        for array in layout.program.arrays
        if array.space is Space.ELEMENTS and array.span == 1
    }
    wider = {
        state: width for state, width in bits.items() if width > _FORMAT_BITS.get(group["state_format"], 64)
    }
    return Footprint(optimizer.defaults, layout.state_bytes() / weight.numel(), wider)


def state_bytes(name: str, model: nn.Module, **options: Any) -> tuple[str, int]:
    """The state format, and the bytes of state for this model's trainable parameters."""
    with warnings.catch_warnings(action="ignore"):
        optimizer = create(name, model, **options)
    total = 0
    for group in optimizer.param_groups:
        trainable = [param for param in group["params"] if param.requires_grad]
        counts = Counter((param.shape, param.dtype) for param in trainable)
        for kind, param in {(param.shape, param.dtype): param for param in trainable}.items():
            total += counts[kind] * optimizer._layout(param, group).state_bytes()
    return optimizer.defaults.get("state_format", "auto"), total
