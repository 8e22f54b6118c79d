"""Compiles kernels for a processor and launches them."""

import bisect
import ctypes
import functools
import itertools
import platform
from collections.abc import Mapping

import numpy as np
import torch

from ravine._backends.devices import flushes_denormals
from ravine._backends.interface import BackendUnavailableError, Integers
from ravine._backends.llvm import threads
from ravine._backends.llvm.driver import Job, module_text
from ravine._backends.llvm.jit import Compiler
from ravine._backends.llvm.transposing import Mover, mover_text, shuffled_taps
from ravine._backends.rewriting import contracted
from ravine._backends.tables import Field, Run, TableBackend, Tables
from ravine._backends.tiles import SHORTEST_ROW, Tile
from ravine._compiler.expr import BITS
from ravine._compiler.kernel import Kernel

_POSITIONS_PER_THREAD = 1 << 15
# A thread takes tiles for about this many positions at once. Its prefetches run on from one into the next,
# and threads would otherwise spend their time on the counter that they share. Shorter turns balance better.
_FEWEST_AT_ONCE, _MOST_AT_ONCE, _TURNS = 1 << 13, 1 << 20, 16


class LlvmBackend(TableBackend):
    name = "llvm"
    tile_size = 1 << 16

    def __init__(self, cpu: str | None = None, features: str | None = None) -> None:
        self._compiler = Compiler(cpu, features)
        self._address = functools.cache(lambda text, *args: self._compiler.address(text(*args)))

    def _text(
        self, kernel: Kernel, has_tails: bool = False, has_transposed: bool = False, is_indexed: bool = False
    ) -> str:
        has, is_x86 = self._compiler.has, platform.machine().lower() in ("x86_64", "amd64")
        if is_x86 and not has("f16c") and any(operand.dtype == "float16" for operand in kernel.operands):
            raise BackendUnavailableError("this processor has no fp16 conversions")
        register = 16 if has("avx512f") else 8
        if any(operand.planes > 1 for operand in kernel.operands):  # which are independent work already
            lanes = register
        else:  # A LoRA's rows are often 16 long.
            lanes = kernel.block if kernel.block > 1 else 16 if kernel.has_rows else 2 * register
        has_tails |= kernel.block == 1
        kernel, has_avx512 = contracted(kernel), has("avx512bw")
        return module_text(kernel, lanes, is_x86, has_tails, has_transposed, has_avx512, is_indexed)

    def assembly(self, kernel: Kernel) -> str:
        return self._compiler.assembly(self._text(kernel))

    def _movers(self, kernel: Kernel, taps: Integers) -> Integers:
        """The addresses of each tensor's `Mover`s."""
        movers = np.zeros((len(taps), len(Mover)), np.int64)
        for mover, count in itertools.product(Mover, set(taps.tolist()) - {1}):
            if (index := kernel.gradient if mover is Mover.GRADIENT_IN else kernel.weight) is not None:
                facts = BITS[kernel.operands[index].dtype], shuffled_taps(count), mover is Mover.WEIGHT_OUT
                movers[taps == count, mover] = self._address(mover_text, *facts)
        return movers

    def prepare(self, kernel: Kernel, tables: Tables, device: torch.device) -> Run:
        if device.type != "cpu":
            raise BackendUnavailableError("it runs on CPU tensors only")
        has_tails = kernel.block > 1 and bool((tables.tiles[:, Tile.COLUMNS] % kernel.block).any())
        movers, first_tiles = self._movers(kernel, tables.tensors[:, Field.TAPS]), tables.first_tiles
        facts = has_tails, bool(movers.any()), tables.listed is not None
        function = threads.Function(self._address(self._text, kernel, *facts))
        sizes = tables.tiles[:, Tile.ROWS] * tables.tiles[:, Tile.COLUMNS]
        positions_before = np.concatenate([[0], np.cumsum(sizes)])[first_tiles].tolist()
        first_rows = tables.tiles[:, Tile.FIRST_ROW].tolist() if tables.listed else []
        row_length, words = max(int(tables.tensors[0, Field.COLUMNS]), SHORTEST_ROW), slice(int(Job.TILES))
        job = (ctypes.c_int64 * len(Job))()
        arrays = tables.tiles, tables.tensors, tables.scalars, movers
        job[Job.TILES :] = [array.ctypes.data for array in arrays]
        job.keeps_alive = arrays, self._compiler  # type: ignore[attr-defined]

        def run(first: int, end: int, as_tensors: Mapping[int, torch.Tensor]) -> None:
            for index, value in as_tensors.items():
                tables.scalar_columns[index][first:end] = value.numpy()
            start, stop = first_tiles[first], first_tiles[end]
            positions = positions_before[end] - positions_before[first]
            if tables.listed:
                stop = bisect.bisect_left(first_rows, count := tables.listed[1])
                positions = count * row_length
            useful = max(1, min(stop - start, positions // _POSITIONS_PER_THREAD, torch.get_num_threads()))
            turn = min(max(positions // (useful * _TURNS), _FEWEST_AT_ONCE), _MOST_AT_ONCE)
            at_once = max(1, turn * (stop - start) // positions)
            job[words] = [start, stop, at_once, flushes_denormals(), *(tables.listed or (0, 0))]
            threads.run(function, ctypes.addressof(job), useful)

        return run
