"""Compiles kernels for a processor and launches them."""

import ctypes
import platform
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ravine._backends.devices import flushes_denormals
from ravine._backends.interface import BackendUnavailableError
from ravine._backends.llvm import threads
from ravine._backends.llvm.driver import Job, module_text
from ravine._backends.llvm.jit import Compiler
from ravine._backends.tables import Run, TableBackend, Tables
from ravine._backends.tiles import Tile
from ravine._expressions.kernel import Kernel

_POSITIONS_PER_THREAD = 1 << 15
# Threads that took small tiles one by one would spend their time on the counter that they share.
_POSITIONS_AT_ONCE = 1 << 13


class LlvmBackend(TableBackend):
    name = "llvm"
    tile_size = 1 << 16

    def __init__(self, cpu: str | None = None, features: str | None = None) -> None:
        self._compiler = Compiler(cpu, features)
        self._compiled: dict[tuple[Kernel, bool], Any] = {}

    def _text(self, kernel: Kernel, has_tails: bool = False) -> str:
        has, is_x86 = self._compiler.has, platform.machine().lower() in ("x86_64", "amd64")
        if is_x86 and not has("f16c") and any(operand.dtype == "float16" for operand in kernel.operands):
            raise BackendUnavailableError("this processor has no fp16 conversions")
        return module_text(
            kernel,
            kernel.block if kernel.block > 1 else 32 if has("avx512f") else 16,
            is_x86,
            has_tails or kernel.block == 1,
        )

    def assembly(self, kernel: Kernel) -> str:
        return self._compiler.assembly(self._text(kernel))

    def _function(self, kernel: Kernel, has_tails: bool) -> Any:
        if (key := (kernel, has_tails)) not in self._compiled:
            self._compiled[key] = threads.Function(self._compiler.address(self._text(*key)))
        return self._compiled[key]

    def prepare(self, kernel: Kernel, tables: Tables, device: torch.device) -> Run:
        if device.type != "cpu":
            raise BackendUnavailableError("it runs on CPU tensors only")
        has_tails = bool((tables.tiles[:, Tile.COLUMNS] % kernel.block).any())
        function, first_tiles = self._function(kernel, has_tails), tables.first_tiles
        sizes = tables.tiles[:, Tile.ROWS] * tables.tiles[:, Tile.COLUMNS]
        positions_before = np.concatenate([[0], np.cumsum(sizes)])[first_tiles].tolist()
        job = (ctypes.c_int64 * len(Job))()
        job[Job.TILES :] = [table.ctypes.data for table in (tables.tiles, tables.tensors, tables.scalars)]

        def run(first: int, end: int, as_tensors: Mapping[int, torch.Tensor]) -> None:
            for index, value in as_tensors.items():
                tables.scalar_columns[index][first:end] = value.numpy()
            start, stop = first_tiles[first], first_tiles[end]
            positions = positions_before[end] - positions_before[first]
            at_once = max(1, _POSITIONS_AT_ONCE * (stop - start) // positions)
            job[: Job.TILES] = [start, stop, at_once, flushes_denormals()]
            useful_threads = max(1, min(stop - start, positions // _POSITIONS_PER_THREAD))
            threads.run(function, ctypes.addressof(job), min(useful_threads, torch.get_num_threads()))

        return run
