"""Compiles kernels for a processor and launches them."""

import platform
import threading
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from numpy.typing import NDArray

from ravine._backends.interface import BackendUnavailableError, Integers
from ravine._backends.llvm import threads
from ravine._backends.llvm.driver import module_text
from ravine._backends.tables import Run, TableBackend
from ravine._backends.tiles import Tile
from ravine._expressions.kernel import Kernel

_POSITIONS_PER_THREAD = 1 << 15
_lock = threading.Lock()


class LlvmBackend(TableBackend):
    name = "llvm"
    tile_size = 1 << 16

    def __init__(self, cpu: str | None = None, features: str | None = None) -> None:
        """For this processor, or for one whose instructions it also has."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._cpu = cpu or llvm.get_host_cpu_name()
        self._features = llvm.get_host_cpu_features().flatten() if features is None else features
        self._compiled: dict[Kernel, tuple[Any, Any]] = {}

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self._features.split(",")

    def _machine(self) -> Any:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(self._cpu, self._features, opt=2, jit=True)

    def _module(self, kernel: Kernel, machine: Any) -> Any:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        if is_x86 and not self._has("f16c") and any(op.dtype == "float16" for op in kernel.operands):
            raise BackendUnavailableError("this processor has no fp16 conversions")
        lanes = kernel.block if kernel.block > 1 else 32 if self._has("avx512f") else 16
        module = llvm.parse_assembly(module_text(kernel, lanes))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return module

    def assembly(self, kernel: Kernel) -> str:
        machine = self._machine()
        return str(machine.emit_assembly(self._module(kernel, machine)))

    def _function(self, kernel: Kernel) -> Any:
        with _lock:
            if kernel not in self._compiled:
                machine = self._machine()
                engine = llvm.create_mcjit_compiler(self._module(kernel, machine), machine)
                engine.finalize_object()
                # The engine owns the machine code.
                self._compiled[kernel] = threads.Function(engine.get_function_address("run")), engine
            return self._compiled[kernel][0]

    def prepare(self, kernel: Kernel, tiles: Integers, device: torch.device) -> Run:
        if device.type != "cpu":
            raise BackendUnavailableError("it runs on CPU tensors only")
        function = self._function(kernel)
        positions = int(tiles[:, Tile.ROWS] @ tiles[:, Tile.COLUMNS])
        useful_threads = max(1, min(len(tiles), positions // _POSITIONS_PER_THREAD))

        def run(tensors: Integers, scalars: NDArray[np.int32]) -> None:
            words = (0, len(tiles), tiles.ctypes.data, tensors.ctypes.data, scalars.ctypes.data)
            job = np.array(words, np.int64)  # in the order of driver.Job
            threads.run(function, job.ctypes.data, min(useful_threads, torch.get_num_threads()))

        return run
