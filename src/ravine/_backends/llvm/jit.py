"""Compiles LLVM IR into this process."""

import threading
from typing import Any

import llvmlite.binding as llvm

from ravine._backends.interface import BackendUnavailableError

_lock = threading.Lock()


class Compiler:
    def __init__(self, cpu: str | None = None, features: str | None = None) -> None:
        """For this processor, or for one whose instructions it also has."""
        try:
            llvm.check_jit_execution()
        except OSError as error:  # Running a kernel would crash the process.
            reason = "this system does not let a process run code that it made"
            raise BackendUnavailableError(reason) from error
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._cpu = cpu or llvm.get_host_cpu_name()
        self._features = llvm.get_host_cpu_features().flatten() if features is None else features
        self._engines: list[Any] = []  # They own the machine code.

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self._features.split(",")

    def _optimised(self, text: str) -> tuple[Any, Any]:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(self._cpu, self._features, opt=2, jit=True)
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return module, machine

    def assembly(self, text: str) -> str:
        module, machine = self._optimised(text)
        return str(machine.emit_assembly(module))

    def address(self, text: str) -> int:
        """That of the function `@run`, for as long as this compiler lives."""
        with _lock:
            self._engines.append(engine := llvm.create_mcjit_compiler(*self._optimised(text)))
            engine.finalize_object()
            return int(engine.get_function_address("run"))
