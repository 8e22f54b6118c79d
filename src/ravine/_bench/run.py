"""Runs the benchmark's rows."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ravine._bench.cases import CASES
from ravine._bench.peers import BASELINE, PEERS
from ravine._bench.shapes import SHAPES, workload
from ravine._bench.timing import Stream, interleaved
from ravine._demo.comparison import state_bytes

_STREAMED_ELEMENTS = 1 << 27


@dataclass(frozen=True)
class Row:
    """Times are in seconds. T is torch's fused AdamW on fp32 weights of the same shapes."""

    case: str
    shapes: str
    tensors: int
    weights: int
    seconds: float
    t: float
    floor: float  # the bytes that the rule must move, over the measured bandwidth
    bandwidth: float  # bytes a second
    state_bytes: int
    first_step: float
    peers: dict[str, float]
    peers_first_step: dict[str, float]


class Bench:
    def __init__(self, device: torch.device, model: str, seconds: float, peers: bool, compiled: bool) -> None:
        self._device, self._model, self._seconds = device, model, seconds
        self._peers = {
            name: peer for name, peer in PEERS.items() if peers and (compiled or not peer.compiled)
        }
        weights = sum(map(math.prod, SHAPES[model]))
        self._stream = Stream(
            device, min(2 * weights, _STREAMED_ELEMENTS * (1 if device.type == "cpu" else 8))
        )
        self._workload = functools.cache(lambda shapes, dtype: workload(shapes, dtype, device))
        self._baseline = functools.cache(
            lambda shapes: BASELINE.build(self._workload(shapes, torch.float32).params)
        )

    def row(self, name: str) -> Row:
        case = CASES[name]
        shapes = case.shapes or self._model
        params, before_step = self._workload(shapes, case.dtype)
        start = [param.detach().clone() for param in params]
        ours = case.build(params)
        built = {label: self._peers[label].build(params) for label in case.peers if label in self._peers}
        peers = {label: optimizer for label, optimizer in built.items() if optimizer}
        contestants = {"T": self._baseline(shapes), "ravine": ours, **peers}
        work: dict[str, Callable[[], object]] = {label: o.step for label, o in contestants.items() if o}
        times = interleaved({"stream": self._stream, **work}, before_step, self._device, self._seconds)
        with torch.no_grad():  # A gradient that never changes sends the self-tuning rules far away.
            for param, original in zip(params, start, strict=True):
                param.copy_(original)

        weights = sum(param.numel() for param in params)
        bandwidth = self._stream.bytes_moved / times["stream"].seconds
        return Row(
            case=name,
            shapes=shapes,
            tensors=len(params),
            weights=weights,
            seconds=times["ravine"].seconds,
            t=times["T"].seconds,
            floor=case.bytes_moved * weights / bandwidth,
            bandwidth=bandwidth,
            state_bytes=state_bytes(ours),
            first_step=times["ravine"].first,
            peers={label: times[label].seconds for label in peers},
            peers_first_step={label: times[label].first for label in peers},
        )
