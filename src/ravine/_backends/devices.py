"""What differs between devices: streams, graph capture, fp64, and copies that keep the host from waiting."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ravine import _torch

_DENORMAL = 1e-310


def is_capturing(device_type: str) -> bool:
    """Whether work for the device is being recorded in a graph, rather than run."""
    ask = getattr(vars(torch).get(device_type), "__dict__", {}).get("is_current_stream_capturing")
    return ask is not None and bool(ask())


def current_stream(device: torch.device) -> int:
    """The raw handle, which is ten times as quick to get as a `torch.Stream`."""
    return _torch.cuda_stream(device) if device.type == "cuda" else 0


class StreamOrder:
    """Has steps on different CUDA streams run one after another, since they share scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, torch.cuda.current_stream(device)

    def follow(self) -> None:
        if current_stream(self._device) != self._last.cuda_stream and not is_capturing("cuda"):
            last, self._last = self._last, torch.cuda.current_stream(self._device)
            self._last.wait_stream(last)


def flushes_denormals() -> bool:
    """Whether `torch.set_flush_denormal` is on for this thread."""
    return _DENORMAL * 2 == 0


@contextlib.contextmanager
def denormals(flushed: bool) -> Iterator[None]:
    was_flushing = flushes_denormals()
    torch.set_flush_denormal(flushed)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):  # Apple's GPUs, and some of Intel's
        return torch.float32
    return torch.float64


def _staging(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    # torch's pinned allocator holds a block back until the copies from it have ended, or their graph has.
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type in ("cuda", "xpu"))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of a CPU tensor on the device. The original may change at once."""
    with torch.inference_mode(False):  # A later step may write to it outside that mode.
        staged = _staging(tensor.shape, tensor.dtype, device).copy_(tensor)
        # On MPS, a non-blocking copy can read its source after that has been freed.
        return staged.to(device, non_blocking=device.type != "mps")


class Uploads:
    """Small arrays on a device, each uploaded again only when it has changed. Never write to one."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._device_type = device, device.type
        self._known: dict[Hashable, tuple[bytes, int, Tensor]] = {}
        self._read_by_graphs: list[Tensor] = []

    def __call__(self, name: Hashable, array: NDArray[Any], is_constant: bool = False) -> Tensor:
        contents, stream = b"" if is_constant else array.tobytes(), current_stream(self.device)
        known = self._known.get(name)
        if is_capturing(self._device_type):
            if known and known[0] == contents:
                self._read_by_graphs.append(known[2])
                return known[2]
            return upload(torch.from_numpy(array), self.device)  # Only a replay fills it, so it is not kept.
        # torch reuses freed memory in the order of the stream that allocated it, so a copy serves only that.
        if not known or known[:2] != (contents, stream):
            # A new tensor each time: a launch that reads the old one may still be queued.
            known = self._known[name] = contents, stream, upload(torch.from_numpy(array), self.device)
        return known[2]


class Download:
    """Numbers on their way to the host, which does not wait for them. None of them may be -inf."""

    def __init__(self, numbers: Tensor) -> None:
        self._copy = _staging(numbers.shape, numbers.dtype, numbers.device).fill_(-math.inf)
        self._copy.copy_(numbers, non_blocking=True)

    def arrived(self) -> list[float] | None:
        numbers: list[float] = self._copy.tolist()
        return None if -math.inf in numbers else numbers
