"""What a comparison measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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


@dataclass(frozen=True)
class Results:
    results: list[Result]
    steps: int
    trainable_weights: int
