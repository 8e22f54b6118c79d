"""What a training problem consists of."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ravine._optimizer.options import whole


@dataclass(frozen=True, kw_only=True)
class Task:
    """A model and its data, to train once for each optimizer.

    Args:
        build_model: Returns a new model. torch's generator is seeded before the call.
        loss: Takes the model and one batch, and returns the mean loss.
        train_batches: A list, a `DataLoader` or anything else that can be iterated again and again.
        validation_batches: The same, for held-out data. It is read about ten times a run.
        steps: The length of a run.

    Example:
        >>> batches = list(torch.randn(12, 8, 16))
        >>> task = ravine.Task(
        ...     build_model=lambda: torch.nn.Linear(16, 1),
        ...     loss=lambda model, batch: model(batch).square().mean(),
        ...     train_batches=batches[:10],
        ...     validation_batches=batches[10:],
        ...     steps=20,
        ... )
    """

    build_model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Any], Tensor]
    train_batches: Iterable[Any]
    validation_batches: Iterable[Any]
    steps: int = 300

    def __post_init__(self) -> None:
        if isinstance(self.build_model, nn.Module) or not callable(self.build_model):
            raise TypeError("build_model must be a function that returns a new model: each run needs one.")
        if not callable(self.loss):
            raise TypeError("loss must be a function of the model and a batch.")
        for name in ("train_batches", "validation_batches"):
            batches = getattr(self, name)
            if isinstance(batches, Iterator) or not isinstance(batches, Iterable):
                raise TypeError(
                    f"{name} is read more than once, so it must be a list, a DataLoader or the like, "
                    f"not {type(batches).__name__}."
                )
        object.__setattr__(self, "steps", whole(1)("steps", self.steps))


@dataclass(frozen=True)
class RandomBatches:
    """Endless batches. The stream has its own generator, so that dropout does not change the data."""

    draw: Callable[[torch.Generator], Any]

    def __iter__(self) -> Iterator[Any]:
        generator = torch.Generator().manual_seed(int(torch.randint(2**31, ())))
        while True:
            yield self.draw(generator)
