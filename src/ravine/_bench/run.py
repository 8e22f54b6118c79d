"""Runs the benchmark's rows."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ravine._bench.cases import case_named
from ravine._bench.peers import BASELINE, SPARSE_BASELINE, peer_named
from ravine._bench.shapes import SHAPES, iterate, largest_model, workload
from ravine._bench.timing import Stream, interleaved
from ravine._demo.results import state_bytes

_STREAMED_ELEMENTS = 1 << 27


@dataclass(frozen=True)
class Row:
    """Times are in seconds. T is torch's fused AdamW on fp32 weights of the same shapes."""

    case: str
    shapes: str
    tensors: int
    weights: int
    seconds: float  # the longer of the next two, since the host and a GPU work side by side
    kernel: float
    host: float
    t: float
    t_kernel: float
    t_host: float
    floor: float  # the bytes that the rule must move, over the measured bandwidth
    bandwidth: float  # bytes a second
    state_bytes: int
    first_step: float
    peers: dict[str, float]
    peers_first_step: dict[str, float]
    failed_peers: dict[str, str]


def default_model(device: torch.device) -> str:
    return largest_model(torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else "gpt2"


class Bench:
    def __init__(self, device: torch.device, model: str, seconds: float, peers: bool, compiled: bool) -> None:
        self._device, self._model, self._seconds = device, model, seconds
        self._with_peers, self._with_compiled = peers, compiled
        weights = sum(map(math.prod, SHAPES[model]))
        most_streamed = _STREAMED_ELEMENTS * (1 if device.type == "cpu" else 8)
        self._stream = Stream(device, min(2 * weights, most_streamed))
        self._workload, self._baseline = functools.cache(workload), functools.cache(self._new_baseline)

    def _new_baseline(self, shapes: str) -> torch.optim.Optimizer | None:
        peer = SPARSE_BASELINE if shapes == "sparse" else BASELINE
        return peer.build(self._workload(shapes, torch.float32, self._device).params)

    def row(self, name: str) -> Row:
        case = case_named(name)
        shapes = case.shapes or self._model
        # Hooks in the backward pass would step the baseline's parameters too.
        load = workload if case.in_backward else self._workload
        params, before_step = load(shapes, case.dtype, self._device)
        start = [param.detach().clone() for param in params]
        ours = case.build(params)
        getattr(ours, "train", lambda: None)()
        labels = (label for label in case.peers if self._with_compiled or not peer_named(label).compiled)
        faults = {label: peer_named(label).fault(params[0]) for label in labels if self._with_peers}
        built = {label: peer_named(label).build(params) for label, fault in faults.items() if not fault}
        peers = {label: optimizer for label, optimizer in built.items() if optimizer}
        contestants = {"T": self._baseline(shapes), "ravine": ours, **peers}
        work: dict[str, Callable[[], object]] = {
            label: functools.partial(iterate, optimizer) if case.in_backward else optimizer.step
            for label, optimizer in contestants.items()
            if optimizer
        }
        times = interleaved(self._stream, work, before_step, self._seconds)
        with torch.no_grad():  # A gradient that never changes sends the self-tuning rules far away.
            for param, original in zip(params, start, strict=True):
                param.copy_(original)

        weights = sum(param.numel() for param in params)
        bandwidth = self._stream.bytes_moved / times["stream"].kernel
        return Row(
            case=name,
            shapes=shapes,
            tensors=len(params),
            weights=weights,
            seconds=times["ravine"].seconds,
            kernel=times["ravine"].kernel,
            host=times["ravine"].host,
            t=times["T"].seconds,
            t_kernel=times["T"].kernel,
            t_host=times["T"].host,
            floor=case.bytes_moved * weights / bandwidth,
            bandwidth=bandwidth,
            state_bytes=state_bytes(ours),
            first_step=times["ravine"].first,
            peers={label: times[label].seconds for label in peers},
            peers_first_step={label: times[label].first for label in peers},
            failed_peers={label: fault for label, fault in faults.items() if fault},
        )
