"""Builds kernels for a device, tries each on scratch tensors, and launches them."""

import contextlib
import threading
from collections.abc import Iterator

import torch
import triton

from ravine._backends.interface import BackendUnavailableError
from ravine._backends.tables import Run, TableBackend, Tables
from ravine._backends.triton import build
from ravine._backends.triton.launch import TableRun
from ravine._backends.triton.source import STRIP, Tuning, has_rows, patch_widths, source
from ravine._backends.triton.trial import Trial
from ravine._expressions.kernel import Kernel

_OLDEST_TRITON = (3, 6)
_Variant = tuple[Kernel, tuple[int, ...], torch.device]


@contextlib.contextmanager
def _unavailable_on_failure() -> Iterator[None]:
    """Triton fails in many ways: its own errors, a missing C compiler, a driver that is too old."""
    try:
        yield
    except (BackendUnavailableError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # A compiler's message starts with the source and ends with the reason.
        reason = " ".join(str(error).strip().splitlines()[-3:])
        raise BackendUnavailableError(
            f"a kernel fails to build ({type(error).__name__}: {reason})"
        ) from error


class _Untried(TableBackend):
    """Launches kernels as they come. This is what a trial tries."""

    name = "triton"
    writes_partials = True

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self.tile_size = tuning, tuning.patches * tuning.patch
        self._launchers: dict[_Variant, build.Launcher] = {}

    def widest_tile(self, kernel: Kernel) -> int:
        return STRIP if has_rows(kernel) else self.tile_size

    def prepare(self, kernel: Kernel, tables: Tables, device: torch.device) -> Run:
        variant = kernel, patch_widths(kernel, tables.tiles, self.tuning.patch), device
        if variant not in self._launchers:
            text = source(*variant[:2], self.tuning.patch)
            is_gpu = device.type == "cuda"
            self._launchers[variant] = (
                build.for_gpu(text, device, self.tuning) if is_gpu else build.for_interpreter(text)
            )
        return TableRun(self._launchers[variant], tables, device)


class TritonBackend(_Untried):
    def __init__(self, tuning: Tuning = Tuning()) -> None:  # noqa: B008
        super().__init__(tuning)
        if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
            raise BackendUnavailableError(f"it needs Triton 3.6 or later, not {triton.__version__}")
        self._untried = _Untried(tuning)
        self._faults: dict[_Variant, str | None] = {}
        self._lock = threading.Lock()  # Each GPU's backward hooks run on a thread of their own.

    def _fault(self, variant: _Variant) -> str | None:
        kernel, widths, device = variant
        try:
            with _unavailable_on_failure():
                Trial(kernel, widths, self.tuning.patch).check(self._untried, device)
        except BackendUnavailableError as error:
            return str(error)
        return None

    def prepare(self, kernel: Kernel, tables: Tables, device: torch.device) -> Run:
        if device.type != ("cpu" if triton.knobs.runtime.interpret else "cuda"):
            raise BackendUnavailableError(
                "it runs on CUDA and ROCm tensors, or with TRITON_INTERPRET=1 on CPU tensors instead"
            )
        variant = kernel, patch_widths(kernel, tables.tiles, self.tuning.patch), device
        with self._lock:
            if variant not in self._faults:
                self._faults[variant] = self._fault(variant)
            if fault := self._faults[variant]:
                raise BackendUnavailableError(fault)
            return self._untried.prepare(kernel, tables, device)
