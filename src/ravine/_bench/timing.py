"""Times steps in turn with one another, so that a busy moment slows all of them alike."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ravine import _torch
from ravine._demo.training import clock
from ravine._runtime.memory import zeros

Work = Callable[[], object]
FEWEST_ROUNDS = 3
_CYCLES_A_SECOND = 3e9  # more than any GPU's clock
_FIRST_STEP = """
import sys, time, torch
weights = [torch.nn.Parameter(torch.ones(s, device=sys.argv[2])) for s in ((256, 256), (256,))]
for weight in weights:
    weight.grad = torch.ones_like(weight)
torch.optim.AdamW(weights).step()
start = time.perf_counter()
import ravine
ravine.create(sys.argv[1], weights).step()
weights[0].sum().item()
print(time.perf_counter() - start)
"""


class Timing(NamedTuple):
    """Medians, in seconds. On a CPU the first two are the same."""

    kernel: float  # the device's time, when it never has to wait for the host
    host: float  # until the call returns
    first: float  # the first call, which allocates and compiles

    @property
    def seconds(self) -> float:
        return max(self.kernel, self.host)


class Stream:
    """Plain memory traffic: a copy on a GPU. A copy on a CPU also reads the lines that it overwrites, so
    there it is a product in place, on huge pages as ravine's state is."""

    def __init__(self, device: torch.device, elements: int) -> None:
        self.device = device
        self._target = zeros((elements,), None, torch.float32, device)
        self._source = self._target if self._target.is_cpu else self._target.clone().normal_()
        self.bytes_moved = 2 * self._source.nbytes

    def __call__(self) -> None:
        if self._target.is_cpu:
            self._target.mul_(0.5)
        else:
            self._target.copy_(self._source)


def _wall_times(work: Work, before: Work, device: torch.device) -> tuple[float, float]:
    """Until the device has finished, and until the call has returned."""
    before()
    start = clock(device)
    work()
    returned = time.perf_counter()
    return (returned if device.type == "cpu" else clock(device)) - start, returned - start


def _sample(work: Work, before: Work, device: torch.device) -> tuple[float, float]:
    """Kernel time and host time."""
    finished, host = _wall_times(work, before, device)
    if device.type != "cuda":
        return finished, host
    before()
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The host queues the whole step meanwhile.
        _torch.keep_gpu_busy(int(_CYCLES_A_SECOND * (host + 2e-4)))
        start.record()
        work()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3, host


def in_lockstep(work: Sequence[Work], rounds: int, barrier: Work) -> list[float]:
    """The median times, where all ranks must make the same calls."""
    samples = [[_sample(each, barrier, torch.device("cpu"))[0] for each in work] for _ in range(rounds)]
    return list(map(statistics.median, zip(*samples, strict=True)))


def interleaved(stream: Stream, steps: Mapping[str, Work], before: Work, seconds: float) -> dict[str, Timing]:
    """The stream and each step run for about `seconds`, and at least three times. `before` is not timed.

    The first two steps share their time and always take turns, so that neither has the caches to itself.
    """
    work: dict[str, Work] = {"stream": stream, **steps}
    device = stream.device
    first = {name: _wall_times(function, before, device)[0] for name, function in work.items()}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in work}
    spent, pair = dict.fromkeys(work, 0.0), list(steps)[:2]
    while due := [name for name in work if len(samples[name]) < FEWEST_ROUNDS or spent[name] < seconds]:
        # The fast ones keep each other company to the end: their ratios are the ones that count.
        slowest = max(max(samples[name][-1]) if samples[name] else float("inf") for name in due)
        for name, times in samples.items():
            if name in due or name in pair or max(times[-1]) < 3 * slowest:
                start = time.perf_counter()
                times.append(_sample(work[name], before, device))
                sharing = pair if name in pair else [name]
                spent |= dict.fromkeys(sharing, spent[name] + (time.perf_counter() - start) / len(sharing))
    medians = {name: map(statistics.median, zip(*times, strict=True)) for name, times in samples.items()}
    return {name: Timing(kernel, host, first[name]) for name, (kernel, host) in medians.items()}


def first_step_seconds(name: str, device: torch.device) -> float:
    """`import ravine` and the first step, in a new process in which torch's own optimizer has stepped."""
    command = [sys.executable, "-c", _FIRST_STEP, name, str(device)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
