"""Finds the shortest run with which an optimizer reaches a loss. Each length gets a full schedule."""

import contextlib
import math
import weakref
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from ravine import _torch
from ravine._demo.results import Reached, state_bytes
from ravine._demo.training import Run

SEEDS = 3
# Of the baseline's steps.
SHARES, FIRST_SHARE = (0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.75, 0.9, 1.0), 0.5
# With one refresh of SOAP's bases.
MEMORY_STEPS = 12


def shortest(runs_of: Callable[[int], list[Run]], steps: int, target: float | None, peak: int) -> Reached:
    """Without a target it is the baseline, which takes all the steps."""
    by_length: dict[int, tuple[float, float]] = {}
    lengths = sorted({math.ceil(share * steps) for share in SHARES}) if target is not None else [steps]
    index = lengths.index(math.ceil(FIRST_SHARE * steps)) if target is not None else 0
    while 0 <= index < len(lengths) and lengths[index] not in by_length:
        runs = runs_of(lengths[index])
        by_length[lengths[index]] = fmean(run.seconds for run in runs), fmean(run.final_loss for run in runs)
        index += -1 if target is None or by_length[lengths[index]][1] <= target else 1
    long_enough = (length for length, (_, loss) in by_length.items() if target is None or loss <= target)
    best = min(long_enough, default=None)
    return Reached(best, by_length[best][0] if best else None, peak, dict(sorted(by_length.items())))


class _Allocations(_torch.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (each for each in _torch.tree_leaves(values) if type(each) in (Tensor, nn.Parameter))
    return {each.untyped_storage() for each in tensors if each.layout is torch.strided}


def peak_bytes(train: Callable[[Callable[[Run], bool]], Run]) -> int:
    """Weights and state, and the most that gradients, activations and the step's temporaries take at once."""
    allocations = _Allocations()
    with contextlib.ExitStack() as stack:

        def after_step(run: Run) -> bool:
            if run.step == 1:
                stack.enter_context(allocations)
            if run.step == MEMORY_STEPS:
                stack.close()
            return run.step == MEMORY_STEPS

        run = train(after_step)
    weights = sum(param.nbytes for param in run.model.parameters())
    return weights + state_bytes(run.optimizer) + allocations.peak
