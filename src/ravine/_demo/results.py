"""What a comparison measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from ravine._fusion import clones


@dataclass(frozen=True)
class Reached:
    """What an optimizer needed to reach the baseline's final loss, in `compare(to_loss=True)`.

    Attributes:
        steps: The length of the shortest run whose mean loss was low enough, or None if there was none.
        seconds: The mean time of that run.
        peak_bytes: The most memory that tensors took during training.
        by_length: The mean seconds and final validation loss for each length of run that was tried.
    """

    steps: int | None
    seconds: float | None
    peak_bytes: int
    by_length: Mapping[int, tuple[float, float]]


@dataclass(frozen=True)
class Result:
    """One optimizer's run in a `Comparison`; after a sweep, its best run.

    Attributes:
        label: The optimizer as it was named.
        options: Its settings.
        validation_loss: The final loss, which is infinite if the run diverged.
        curve: The validation loss by step.
        state_bytes: The size of the optimizer's state.
        step_seconds: The median time of `optimizer.step()`.
        trials: The validation loss by lr, for each run of a sweep.
        reached: With `to_loss=True`, what it needed to reach the baseline's loss.
    """

    label: str
    options: Mapping[str, Any]
    validation_loss: float
    curve: Mapping[int, float]
    state_bytes: int
    step_seconds: float
    trials: Mapping[float, float] = field(default_factory=dict)
    reached: Reached | None = None


@dataclass(frozen=True)
class Results:
    results: list[Result]
    steps: int
    trainable_weights: int


def state_bytes(optimizer: Optimizer) -> int:
    values = clones.leaves(list(optimizer.state.values()))
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
