"""Builds kernels for a device, tries each on scratch tensors, and launches them."""

import threading

import torch
import triton

from ravine._backends.interface import BackendUnavailableError
from ravine._backends.tables import Run, TableBackend, Tables
from ravine._backends.triton import build, trial
from ravine._backends.triton.launch import TableRun
from ravine._backends.triton.source import Tuning, Variant
from ravine._compiler.kernel import Kernel

_OLDEST_TRITON = (3, 6)


class _Tiled(TableBackend):
    name = "triton"
    writes_partials = True

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self.tile_size = tuning, tuning.tile_size

    def widest_tile(self, kernel: Kernel) -> int:
        return self.tuning.widest_tile(kernel)


class _OnTrial(_Tiled):
    """Runs one kernel with the launcher that it is given, whichever variant the scratch tensors would get."""

    def __init__(self, owner: "TritonBackend", kernel: Kernel, launcher: build.Launcher) -> None:
        super().__init__(owner.tuning)
        self._owner, self._kernel, self._launcher = owner, kernel, launcher

    def prepare(self, kernel: Kernel, tables: Tables, device: torch.device) -> Run:
        if kernel is self._kernel:
            return TableRun(self._launcher, tables, device)
        # This adds up the trial's partial sums. It gets a trial of its own before it meets real ones.
        adder = Variant.of(kernel, tables, self.tuning)
        return TableRun(self._owner.launcher(adder, device), tables, device)


class TritonBackend(_Tiled):
    def __init__(self, tuning: Tuning = Tuning()) -> None:  # noqa: B008
        super().__init__(tuning)
        if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
            raise BackendUnavailableError(f"it needs Triton 3.6 or later, not {triton.__version__}")
        self._launchers: dict[tuple[Variant, torch.device], build.Launcher] = {}
        self._faults: dict[tuple[Variant, torch.device], str | None] = {}
        self._lock = threading.Lock()  # Each GPU's backward hooks run on a thread of their own.

    def launcher(self, variant: Variant, device: torch.device) -> build.Launcher:
        """Built once, so the one that passes a trial is the one that runs."""
        if (variant, device) not in self._launchers:
            self._launchers[variant, device] = (
                build.for_gpu(map(Variant.source, variant.with_shorter_runs()), device, self.tuning)
                if device.type == "cuda"
                else build.for_interpreter(variant.source())
            )
        return self._launchers[variant, device]

    def _fault(self, variant: Variant, device: torch.device) -> str | None:
        try:
            trial.check(variant, _OnTrial(self, variant.kernel, self.launcher(variant, device)), device)
        except BackendUnavailableError as error:
            return str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's own errors, a missing C compiler, a driver that is too old
            # A compiler's message starts with the source and ends with the reason.
            reason = " ".join(str(error).strip().splitlines()[-3:])
            return f"a kernel fails to build ({type(error).__name__}: {reason})"
        return None

    def prepare(self, kernel: Kernel, tables: Tables, device: torch.device) -> Run:
        if device.type != ("cpu" if triton.knobs.runtime.interpret else "cuda"):
            reason = "it runs on CUDA and ROCm tensors, or with TRITON_INTERPRET=1 on CPU tensors instead"
            raise BackendUnavailableError(reason)
        variant = Variant.of(kernel, tables, self.tuning)
        with self._lock:
            if (variant, device) not in self._faults:
                self._faults[variant, device] = self._fault(variant, device)
            if fault := self._faults[variant, device]:
                raise BackendUnavailableError(fault)
            return TableRun(self.launcher(variant, device), tables, device)
