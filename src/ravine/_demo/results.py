"""What a comparison measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer


@dataclass(frozen=True)
class Reached:
    """The shortest run whose mean loss over the seeds is as low as the baseline's. None if there was none."""

    steps: int | None
    seconds: float | None
    peak_bytes: int
    # The mean seconds and final validation loss, by the length of the run.
    by_length: Mapping[int, tuple[float, float]]


@dataclass(frozen=True)
class Result:
    """One optimizer's run; after a sweep, its best run."""

    label: str
    options: Mapping[str, Any]
    # Infinite if the run diverged.
    validation_loss: float
    # Validation loss by step.
    curve: Mapping[int, float]
    state_bytes: int
    # The median time of `optimizer.step()`.
    step_seconds: float
    # Validation loss by lr, for each run of a sweep.
    trials: Mapping[float, float] = field(default_factory=dict)
    # With `to_loss`.
    reached: Reached | None = None


@dataclass(frozen=True)
class Results:
    results: list[Result]
    steps: int
    trainable_weights: int


def state_bytes(optimizer: Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    # A fused optimizer's state shows quantized values, but not their codes.
    own = optimizer._fusion.quantized_bytes() if hasattr(optimizer, "_fusion") else 0
    return own + sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
