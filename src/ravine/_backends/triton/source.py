"""Prints a kernel as a Triton function. Each program takes one tile, a patch at a time.

The function has a path for each patch shape that its tiles need, with and without vector loads.
A tile picks its own, so an odd tensor slows no other and a new pointer never needs a new kernel.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ravine._backends.interface import Integers
from ravine._backends.tables import Field, Tables
from ravine._backends.tiles import SHORTEST_ROW, Tile, cut
from ravine._backends.triton import words
from ravine._backends.triton.operations import expression, widened
from ravine._backends.triton.path import UNIFORM, VECTOR, Path, indented, loop_levels, pointer, vectors
from ravine._backends.triton.shortcuts import lowered
from ravine._compiler.kernel import Grid, Kernel

# Patches with several rows work a column's values out once, and keep its sum in a register.
STRIP = 256


class Tuning(NamedTuple):
    """Launch settings. `make gpu-check` times others beside these."""

    threads: int = 128
    patches: int = 8  # in a tile
    run: int = 32  # neighbours that a thread takes of a block, whose work it repeats
    # Without a stated limit, ptxas spills a few wherever that fits one more block on a multiprocessor.
    registers: int = 255

    @property
    def patch(self) -> int:
        return self.threads * VECTOR

    @property
    def tile_size(self) -> int:
        return self.patches * self.patch

    def widest_tile(self, kernel: Kernel) -> int:
        return STRIP if kernel.has_rows else self.tile_size


def _patch_widths(kernel: Kernel, tiles: Integers, patch: int) -> tuple[int, ...]:
    """For each tile the narrowest that holds its rows, and for a tile of one row the widest."""
    widths = (max(SHORTEST_ROW, kernel.block), 64, STRIP, patch)[: 3 if kernel.has_rows else 4]
    choices = np.where(tiles[:, Tile.ROWS] > 1, np.searchsorted(widths[:-1], tiles[:, Tile.COLUMNS]), -1)
    return tuple(sorted({widths[choice] for choice in np.unique(choices)}))


def _prologue(kernel: Kernel) -> Iterator[str]:
    yield f"tile = tiles + (tl.program_id(0).to(tl.int64) + first_tile) * {len(Tile)}"
    for field in Tile:
        name = {Tile.ROWS: "height", Tile.COLUMNS: "width"}.get(field)
        yield f"{name or field.name.lower()} = tl.load(tile + {field:d})" + (".to(tl.int32)" if name else "")
    yield f"own = tensors + (tensor - first_tensor) * {len(Field) + len(kernel.operands)}"
    yield f"if tl.load(own + {Field.IS_ACTIVE:d}) == 0:"
    yield "    return"
    yield f"own_scalars = scalars + (tensor - first_tensor) * {len(kernel.scalars)}"
    yield f"columns = tl.load(own + {Field.COLUMNS:d})"
    yield f"row_stride = tl.load(own + {Field.ROW_STRIDE:d}).to(tl.int32)"
    yield f"position = tl.load(own + {Field.FIRST_POSITION:d}) + first_row * row_stride + first_column"
    yield "position = position.to(tl.int32)"
    yield f"channels = divisor(tl.load(own + {Field.CHANNELS:d}))"
    yield f"taps = divisor(tl.load(own + {Field.TAPS:d}))"
    # A constant that ptxas cannot see: it would set a register to it anew for each use.
    yield "upper_half = (number >> 63).to(tl.int32) - 65536"
    yield "start = first_row * columns + first_column"
    yield "stride = tl.where(height > 1, columns, 0)"
    for index in range(len(kernel.operands)):
        yield f"a{index} = tl.load(own + {len(Field) + index})"
    for number, (step, level) in enumerate(zip(kernel.instructions, loop_levels(kernel), strict=True)):
        if level == UNIFORM and step.op == "load":
            entry = f"tl.load({pointer(kernel, step.value, f'a{step.value}')})"
            yield f"v{number} = {widened(entry, kernel.operands[step.value].dtype)}"
        elif level == UNIFORM:
            yield f"v{number} = {expression(step, kernel.is_low_precision)}"


def _paths(variant: "Variant") -> Iterator[str]:
    kernel, widths, patch, run, has_transposed = variant
    if not vectors(kernel):  # such as a stage with one value a tensor, or with a thread for each filter
        columns = widths[-1] if kernel.has_rows else patch // VECTOR
        yield from Path(kernel, max(patch // VECTOR // columns, 1), columns, 0, has_transposed).lines()
        return
    if kernel.gradient is not None:
        yield f"shift = (a{kernel.gradient} & 15).to(tl.int32)"
    addresses = " | ".join([f"a{index}" for index in vectors(kernel) if index != kernel.gradient] or ["0"])
    unit = max(VECTOR, kernel.block)
    yield f"is_odd = (((start | stride | width) & {unit - 1}) | (({addresses}) & 15)) != 0"
    yield "path = tl.where(is_odd, 1, " + ("2 * (taps[0] > 1).to(tl.int32))" if has_transposed else "0)")
    yield from (f"path += 3 * (width > {width}).to(tl.int32)" for width in widths[:-1])
    # Scalar accesses need more registers, and the neediest path sets the number for all.
    odd = patch // 2 if kernel.block == 1 else patch // 4
    whole = patch // VECTOR * run
    for number, width in enumerate(widths):
        wide = whole if width == patch else width
        paths = (
            # Two runs of one vector each keep a warp's fp32 accesses together.
            Path(kernel, whole // wide, wide, run if kernel.is_low_precision else words.VECTOR_WORDS),
            Path(kernel, max(odd // width, 1), min(width, max(odd, STRIP)), 0, has_transposed),
            Path(kernel, patch // width, width, VECTOR, True),
        )
        for kind, path in enumerate(paths[: 2 + has_transposed]):
            yield f"if path == {3 * number + kind}:"
            yield from indented(path.lines())


class Variant(NamedTuple):
    """What tells one compiled kernel from another."""

    kernel: Kernel
    widths: tuple[int, ...]
    patch: int
    run: int
    has_transposed: bool

    @classmethod
    def of(cls, kernel: Kernel, tables: Tables, tuning: Tuning) -> "Variant":
        is_affected = (kernel.gradient, kernel.weight) != (None, None)
        has_transposed = is_affected and bool((tables.tensors[:, Field.TAPS] > 1).any())
        widths = _patch_widths(kernel, tables.tiles, tuning.patch)
        # With rows, a thread also holds values and sums for each of its columns, so it takes no more.
        run = VECTOR if kernel.has_rows else max(VECTOR, min(kernel.block, tuning.run))
        return cls(kernel, widths, tuning.patch, run, has_transposed)

    @classmethod
    def for_grids(cls, kernel: Kernel, grids: Sequence[Grid], tuning: Tuning) -> "Variant":
        tiling = cut(grids, tuning.tile_size, tuning.widest_tile(kernel), set())
        return cls.of(kernel, Tables(kernel, grids, tiling.tiles), tuning)

    def with_shorter_runs(self) -> list["Variant"]:
        """Itself, and then those that need fewer registers."""
        return [self._replace(run=self.run >> n) for n in range((self.run // VECTOR).bit_length())]

    def source(self) -> str:
        """Defines `ravine_stage`, given `tl` and the intrinsics. No user's text gets in."""
        kernel = lowered(self.kernel)
        body = indented([*_prologue(kernel), *_paths(self._replace(kernel=kernel))])
        return "\n".join(["def ravine_stage(tiles, tensors, scalars, first_tile, first_tensor):", *body, ""])
