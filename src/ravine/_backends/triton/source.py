"""Prints a kernel as a Triton function. Each program takes one tile, a patch at a time.

The function has a path for each patch shape that its tiles need, with and without vector loads.
A tile picks its own, so an odd tensor slows no other and a new pointer never needs a new kernel.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ravine._backends.interface import Integers
from ravine._backends.rewriting import contracted, without_shorts
from ravine._backends.tables import Field
from ravine._backends.tiles import SHORTEST_ROW, Tile
from ravine._backends.triton.operations import POINTEES, expression, narrowed, widened
from ravine._backends.triton.shifts import entries_per_vector, shifted
from ravine._expressions.expr import is_4_bit
from ravine._expressions.kernel import BLOCK_OPERATIONS, Access, Instruction, Kernel

VECTOR = 8  # neighbours that a thread takes: 128 bits of bf16
# Patches with several rows work a column's values out once, and keep its sum in a register.
STRIP = 256
_UNIFORM, _BY_COLUMN, _BY_ELEMENT = range(3)
_LEVELS = {Access.TENSOR: _UNIFORM, Access.COLUMN: _BY_COLUMN}
# Loads go first, so that all are in flight together: the compiler moves none across a division.
_READ, _WORK, _WRITE = range(3)
_PHASES = {"load": _READ, "store": _WRITE, "sum": _WRITE}


class Tuning(NamedTuple):
    """Launch settings. `make gpu-check` times others beside these."""

    threads: int = 128
    patches: int = 8  # in a tile
    # Without a stated limit, ptxas spills a few wherever that fits one more block on a multiprocessor.
    registers: int = 255

    @property
    def patch(self) -> int:
        return self.threads * VECTOR


def has_rows(kernel: Kernel) -> bool:
    return any(operand.access in (Access.ROW, Access.COLUMN) for operand in kernel.operands)


def patch_widths(kernel: Kernel, tiles: Integers, patch: int) -> tuple[int, ...]:
    """For each tile the narrowest that holds its rows, and for a tile of one row the widest."""
    widths = (max(SHORTEST_ROW, kernel.block), 64, STRIP, patch)[: 3 if has_rows(kernel) else 4]
    choices = np.where(tiles[:, Tile.ROWS] > 1, np.searchsorted(widths[:-1], tiles[:, Tile.COLUMNS]), -1)
    return tuple(sorted({widths[choice] for choice in np.unique(choices)}))


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _loop(counter: str, end: str, step: int, *body: Iterable[str]) -> Iterator[str]:
    """Not a `for`: with a recent NumPy, the interpreter of Triton 3.6 cannot take its bounds from tensors."""
    yield f"{counter} = 0"
    yield f"while {counter} < {end}:"
    yield from _indented([*itertools.chain(*body), f"{counter} = {counter} + {step}"])


def _levels(kernel: Kernel) -> list[int]:
    """The loop in which each instruction belongs."""
    levels: list[int] = []
    for step in kernel.instructions:
        if step.op == "load":
            levels.append(_LEVELS.get(kernel.operands[step.value].access, _BY_ELEMENT))
        elif step.op in ("position", "block_start", "index_in_block", "store", "sum", *BLOCK_OPERATIONS):
            levels.append(_BY_ELEMENT)
        else:
            levels.append(max((levels[arg] for arg in step.args), default=_UNIFORM))
    return levels


def _pointer(kernel: Kernel, index: int, address: str) -> str:
    return f"({address}).to(tl.pointer_type({POINTEES[kernel.operands[index].dtype]}))"


def _vectors(kernel: Kernel) -> list[int]:
    """The operands that a thread reads or writes several entries of."""
    if any(operand.planes > 1 for operand in kernel.operands):
        return []
    return [index for index, operand in enumerate(kernel.operands) if operand.is_full_size]


def _overwrites(kernel: Kernel) -> list[str]:
    """Triton may have one thread store an entry that another has yet to load."""
    return ["tl.debug_barrier()"] if set(kernel.targets("load")) & set(kernel.targets("store")) else []


class _Path(NamedTuple):
    """The loops over one tile. Values have the shape (rows, blocks, block), or 1 in its place."""

    kernel: Kernel
    rows: int
    columns: int
    is_aligned: bool
    has_transposed: bool = False

    @property
    def unit(self) -> int:
        """Offsets are counted in units and multiplied out, which proves their alignment to the compiler."""
        return max(self.kernel.block, VECTOR if self.is_aligned else 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        block = self.kernel.block if self.kernel.block > 1 else self.columns
        return self.rows, self.columns // block, block

    def _lanes(self, span: int = 1) -> str:
        _, blocks, block = self.shape
        within = f"tl.arange(0, {block // span})[None, None, :]"
        return f"(tl.arange(0, {blocks})[None, :, None] * {block // span} + {within})"

    def _place(self, index: int, plane: int = 0) -> str:
        """The addresses of the patch's entries in an operand."""
        operand = self.kernel.operands[index]
        if operand.access is Access.ROW:
            return f"p{index} + first_row + row"
        if operand.access is Access.COLUMN:
            return f"p{index} + matrix * columns + first_column + column"
        if operand.access is Access.TENSOR:
            return f"p{index} + tl.full({self.shape}, 0, tl.int32)"
        span, planes = operand.per_entry, operand.planes
        first, offset = f"units * {self.unit // span * planes}", f"{self._lanes(span)} * {planes} + {plane}"
        if self.has_transposed and index in (self.kernel.gradient, self.kernel.weight):
            # One 64-bit division for each row, and 32-bit ones for its elements.
            within = f"((({first} % slab).to(tl.int32) + {offset}) % slab)"
            offset += f" - {within} + {within} % taps * channels + {within} // taps"
        return f"p{index} + {first} + ({offset})"

    @property
    def _may_end_in_a_block(self) -> bool:
        return self.kernel.block > 1 and not self.is_aligned

    def _mask(self, index: int) -> str:
        dtype, access, span, _ = self.kernel.operands[index]
        if not self._may_end_in_a_block or span > 1 or access is not Access.EACH:
            return "inside"
        return (
            f"inside & (across * {self.unit} + {self._lanes(2)} * 2 < width)" if is_4_bit(dtype) else "each"
        )

    def _load(self, number: int, index: int, plane: int) -> Iterator[str]:
        dtype, access, *_ = self.kernel.operands[index]
        mask = {Access.ROW: "in_rows", Access.COLUMN: "in_columns"}.get(access) or self._mask(index)
        yield f"v{number} = " + widened(f"tl.load({self._place(index, plane)}, {mask})", dtype)
        if self.is_aligned and index == self.kernel.gradient:
            place = f"{self._place(index)} + {entries_per_vector(dtype)}"
            yield f"following = tl.load({place}, inside & (tl.full((1, 1, 1), 0, tl.int32) != shift))"
        if is_4_bit(dtype):
            low = f"v{number} & 15" if dtype == "uint4" else f"v{number} << 28 >> 28"
            yield f"v{number} = tl.reshape(tl.join({low}, v{number} >> 4), {self.shape})"

    def _store(self, index: int, value: str, plane: int) -> Iterator[str]:
        dtype = self.kernel.operands[index].dtype
        if is_4_bit(dtype):
            pairs = (*self.shape[:2], self.shape[2] // 2, 2)
            yield f"low, high = tl.split(tl.reshape(tl.broadcast_to({value}, {self.shape}), {pairs}))"
            value = "((low & 15) | (high << 4))"
        yield f"tl.store({self._place(index, plane)}, {narrowed(value, dtype)}, {self._mask(index)})"

    def _sum(self, index: int, value: str) -> Iterator[str]:
        mask = "each" if self._may_end_in_a_block else "inside"
        terms = f"tl.broadcast_to(tl.where({mask}, {value}, 0.0), {self.shape})"
        if self.kernel.operands[index].access is Access.ROW:
            yield f"summed = down + tl.arange(0, {self.rows})"
            yield f"tl.store(p{index} + row_sums + summed, {_added(terms, 2, 1)}, summed < height)"
        else:
            yield f"sum{index} = sum{index} + {terms}"

    def _instruction(self, number: int, step: Instruction) -> Iterable[str]:
        match step.op:
            case "load":
                return self._load(number, step.value, step.plane)
            case "store":
                stores = (self._store(step.value, f"v{arg}", plane) for plane, arg in enumerate(step.args))
                return itertools.chain(*stores)
            case "sum":
                return self._sum(step.value, f"v{step.args[0]}")
            case "position":
                return [f"v{number} = position + row * row_stride + column"]
            case "block_start":
                first = f"across * {self.unit} + {self._lanes(step.value)} * {step.value}"
                return [f"v{number} = position + row * row_stride + {first}"]
            case "index_in_block":
                return [f"v{number} = tl.arange(0, {self.kernel.block})[None, None, :]"]
            case "block_max" | "block_count":
                terms, reducer = (
                    f"v{step.args[0]}.to(tl.int32)",
                    "larger" if step.op == "block_max" else "add",
                )
                terms = f"tl.where(each, {terms}, 0)" if self._may_end_in_a_block else terms
                return [
                    f"v{number} = tl.reduce(tl.broadcast_to({terms}, {self.shape}), 2, {reducer}, "
                    "keep_dims=True)"
                ]
        return [f"v{number} = {expression(step, self.kernel.is_low_precision)}"]

    def _instructions(self, level: int, phase: int) -> Iterator[str]:
        for number, (step, own) in enumerate(
            zip(self.kernel.instructions, _levels(self.kernel), strict=True)
        ):
            if (own, _PHASES.get(step.op, _WORK)) == (level, phase):
                yield from self._instruction(number, step)

    def _summed(self, access: Access) -> list[int]:
        return [i for i in self.kernel.targets("sum") if self.kernel.operands[i].access is access]

    def _zeros(self, access: Access) -> list[str]:
        return [f"sum{index} = tl.full({self.shape}, 0.0, tl.float32)" for index in self._summed(access)]

    def _rows(self) -> Iterator[str]:
        yield f"row = down + tl.arange(0, {self.rows})[:, None, None]"
        yield "in_rows = row < height"
        yield f"row_start = start // {self.unit} + row.to(tl.int64) * (stride // {self.unit})"

    def _columns(self) -> Iterator[str]:
        yield f"column = across * {self.unit} + {self._lanes()}"
        # On the aligned path a block is inside or outside as a whole, so one mask serves codes and scales
        # alike.
        first = f"across * {self.unit} + {self._lanes(self.kernel.block)} * {self.kernel.block}"
        yield f"in_columns = {first} < " + (
            "width" if self._may_end_in_a_block else f"width // {self.unit} * {self.unit}"
        )

    def _shifted_gradient(self) -> Iterator[str]:
        if self.is_aligned and (index := self.kernel.gradient) is not None:
            number = self.kernel.instructions.index(Instruction("load", "float", (), index))
            dtype = self.kernel.operands[index].dtype
            yield "if shift != 0:"
            yield from _indented(
                shifted(f"v{number}", widened("following", dtype), self.shape, entries_per_vector(dtype))
            )

    def _patch(self) -> Iterator[str]:
        yield "inside = in_rows & in_columns"
        if self._may_end_in_a_block:
            yield "each = inside & (column < width)"
        yield "units = row_start + across"
        yield from self._instructions(_BY_ELEMENT, _READ)
        yield from self._shifted_gradient()
        yield from self._instructions(_BY_ELEMENT, _WORK)
        yield from _overwrites(self.kernel)
        yield from self._instructions(_BY_ELEMENT, _WRITE)

    def _along_rows(self) -> Iterator[str]:
        along = _loop(
            "across",
            f"(width + {self.unit - 1}) // {self.unit}",
            self.columns // self.unit,
            self._columns(),
            self._patch(),
        )
        return _loop("down", "height", self.rows, self._rows(), along)

    def _down_columns(self) -> Iterator[str]:
        """For a tile that is no wider than the patch."""
        yield "across = 0"
        yield from self._columns()
        yield from self._instructions(_BY_COLUMN, _READ)
        yield from self._instructions(_BY_COLUMN, _WORK)
        yield from self._zeros(Access.COLUMN)
        yield from _loop("down", "height", self.rows, self._rows(), self._patch())
        for index in self._summed(Access.COLUMN):
            place = f"p{index} + band * columns + first_column + column"
            yield f"tl.store({place}, {_added(f'sum{index}', 0)}[None, :, :], in_columns)"

    def lines(self) -> Iterator[str]:
        vectors = _vectors(self.kernel) if self.is_aligned else []
        for index in range(len(self.kernel.operands)):
            pointer = _pointer(self.kernel, index, f"a{index} >> 4 << 4" if index in vectors else f"a{index}")
            yield f"p{index} = " + (f"tl.multiple_of({pointer}, 16)" if index in vectors else pointer)
        yield from self._zeros(Access.TENSOR)
        yield from (
            self._along_rows() if self.rows == 1 and not has_rows(self.kernel) else self._down_columns()
        )
        for index in self._summed(Access.TENSOR):
            yield f"tl.store(p{index} + number, {_added(f'sum{index}', 0, 0, 0)})"


def _added(terms: str, *axes: int) -> str:
    for axis in axes:
        terms = f"tl.reduce({terms}, {axis}, add)"
    return terms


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
    for field in (Field.CHANNELS, Field.TAPS):
        yield f"{field.name.lower()} = tl.load(own + {field:d}).to(tl.int32)"
    yield "slab = channels * taps"
    yield "start = first_row * columns + first_column"
    yield "stride = tl.where(height > 1, columns, 0)"
    for index in range(len(kernel.operands)):
        yield f"a{index} = tl.load(own + {len(Field) + index})"
    for number, (step, level) in enumerate(zip(kernel.instructions, _levels(kernel), strict=True)):
        if level == _UNIFORM and step.op == "load":
            entry = f"tl.load({_pointer(kernel, step.value, f'a{step.value}')})"
            yield f"v{number} = {widened(entry, kernel.operands[step.value].dtype)}"
        elif level == _UNIFORM:
            yield f"v{number} = {expression(step, kernel.is_low_precision)}"


def _paths(kernel: Kernel, widths: tuple[int, ...], patch: int, has_transposed: bool) -> Iterator[str]:
    if not _vectors(kernel):  # such as a stage with one value a tensor, or with a thread for each filter
        columns = widths[-1] if has_rows(kernel) else patch // VECTOR
        yield from _Path(kernel, 1, columns, False, has_transposed).lines()
        return
    if kernel.gradient is not None:
        entry_bytes = 16 // entries_per_vector(kernel.operands[kernel.gradient].dtype)
        yield f"shift = ((a{kernel.gradient} & 15) // {entry_bytes}).to(tl.int32)"
    addresses = " | ".join([f"a{index}" for index in _vectors(kernel) if index != kernel.gradient] or ["0"])
    unit = max(VECTOR, kernel.block)
    yield f"is_odd = (((start | stride | width) & {unit - 1}) | (({addresses}) & 15)) != 0"
    yield from ["is_odd = is_odd | (taps > 1)"] * has_transposed
    yield "path = is_odd.to(tl.int32)" + "".join(f" + 2 * (width > {w}).to(tl.int32)" for w in widths[:-1])
    # Scalar accesses need more registers, and the neediest path sets the number for all.
    odd = patch // 2 if kernel.block == 1 else patch // 4
    for number, width in enumerate(widths):
        yield f"if path == {2 * number}:"
        yield from _indented(_Path(kernel, patch // width, width, True).lines())
        yield f"if path == {2 * number + 1}:"
        yield from _indented(
            _Path(kernel, max(odd // width, 1), min(width, max(odd, STRIP)), False, has_transposed).lines()
        )


def source(kernel: Kernel, widths: tuple[int, ...], patch: int, has_transposed: bool = False) -> str:
    """Defines `ravine_stage`, given `tl`, `root`, `add` and `larger`. No user's text gets in."""
    kernel = without_shorts(contracted(kernel))
    body = _indented([*_prologue(kernel), *_paths(kernel, widths, patch, has_transposed)])
    return "\n".join(["def ravine_stage(tiles, tensors, scalars, first_tile, first_tensor):", *body, ""])
