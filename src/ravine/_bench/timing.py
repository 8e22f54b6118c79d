"""Times steps in turn with one another, so that a busy moment slows all of them alike."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ravine._demo.training import clock
from ravine._engine.memory import zeros

FEWEST_ROUNDS = 3
_FIRST_STEP = """
import sys, time, torch
weights = [torch.nn.Parameter(torch.ones(s, device=sys.argv[2])) for s in ((256, 256), (256,))]
for weight in weights:
    weight.grad = torch.ones_like(weight)
torch.optim.AdamW(weights).step()
start = time.perf_counter()
import ravine
ravine.create(sys.argv[1], weights).step()
print(time.perf_counter() - start)
"""


class Timing(NamedTuple):
    seconds: float  # the median
    first: float  # the first call, which allocates and compiles


def _timed(work: Callable[[], object], before: Callable[[], object], device: torch.device) -> float:
    before()
    start = clock(device)
    work()
    return clock(device) - start


def in_lockstep(
    work: Sequence[Callable[[], object]], rounds: int, barrier: Callable[[], object]
) -> list[float]:
    """The median times, where all ranks must make the same calls."""
    samples = [[_timed(each, barrier, torch.device("cpu")) for each in work] for _ in range(rounds)]
    return list(map(statistics.median, zip(*samples, strict=True)))


def interleaved(
    work: Mapping[str, Callable[[], object]],
    before: Callable[[], object],
    device: torch.device,
    seconds: float,
) -> dict[str, Timing]:
    """Each contestant runs for about `seconds`, and at least three times. `before` is not timed."""
    first = {name: _timed(function, before, device) for name, function in work.items()}
    samples: dict[str, list[float]] = {name: [] for name in work}
    while due := [name for name, own in samples.items() if len(own) < FEWEST_ROUNDS or sum(own) < seconds]:
        # The fast ones keep each other company to the end: their ratios are the ones that count.
        slowest = max(samples[name][-1] if samples[name] else float("inf") for name in due)
        for name, own in samples.items():
            if name in due or own[-1] < 3 * slowest:
                own.append(_timed(work[name], before, device))
    return {name: Timing(statistics.median(own), first[name]) for name, own in samples.items()}


class Stream:
    """Plain memory traffic: a copy on a GPU. A copy on a CPU also reads the lines that it overwrites, so
    there it is a product in place, on huge pages as ravine's state is."""

    def __init__(self, device: torch.device, elements: int) -> None:
        self._target = zeros((elements,), None, torch.float32, device)
        self._source = self._target if self._target.is_cpu else self._target.clone()
        self.bytes_moved = 2 * self._source.nbytes

    def __call__(self) -> None:
        if self._target.is_cpu:
            self._target.mul_(0.5)
        else:
            self._target.copy_(self._source)


def first_step_seconds(name: str, device: torch.device) -> float:
    """`import ravine` and the first step, in a new process in which torch's own optimizer has stepped."""
    command = [sys.executable, "-c", _FIRST_STEP, name, str(device)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
