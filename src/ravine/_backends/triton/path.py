"""Prints the loops over one tile, for one shape of patch and one way of reaching memory."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ravine._backends.triton import words
from ravine._backends.triton.operations import POINTEES, expression, narrowed, widened
from ravine._compiler.expr import BITS, is_4_bit
from ravine._compiler.kernel import BLOCK_OPERATIONS, Access, Instruction, Kernel

VECTOR = 8  # neighbours that a thread takes: 128 bits of bf16
UNIFORM, _BY_COLUMN, _BY_ELEMENT = range(3)
_LEVELS = {Access.TENSOR: UNIFORM, Access.COLUMN: _BY_COLUMN}
# Loads go first, so that all are in flight together: the compiler moves none across a division.
_READ, _WORK, _WRITE = range(3)
_PHASES = {"load": _READ, "store": _WRITE, "sum": _WRITE}


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _loop(counter: str, end: str, step: int, *body: Iterable[str]) -> Iterator[str]:
    """Not a `for`: with a recent NumPy, the interpreter of Triton 3.6 cannot take its bounds from tensors."""
    yield f"{counter} = 0"
    yield f"while {counter} < {end}:"
    yield from indented([*itertools.chain(*body), f"{counter} = {counter} + {step}"])


def loop_levels(kernel: Kernel) -> list[int]:
    """The loop in which each instruction belongs."""
    levels: list[int] = []
    for step in kernel.instructions:
        if step.op == "load":
            levels.append(_LEVELS.get(kernel.operands[step.value].access, _BY_ELEMENT))
        elif step.op in ("position", "block_start", "index_in_block", "store", "sum", *BLOCK_OPERATIONS):
            levels.append(_BY_ELEMENT)
        else:
            levels.append(max((levels[arg] for arg in step.args), default=UNIFORM))
    return levels


def pointer(kernel: Kernel, index: int, address: str) -> str:
    return f"({address}).to(tl.pointer_type({POINTEES[kernel.operands[index].dtype]}))"


def vectors(kernel: Kernel) -> list[int]:
    """The operands that a thread reads or writes several entries of."""
    if any(operand.planes > 1 for operand in kernel.operands):
        return []
    return [index for index, operand in enumerate(kernel.operands) if operand.is_full_size]


def _overwrites(kernel: Kernel) -> list[str]:
    """Triton may have one thread store an entry that another has yet to load."""
    return ["tl.debug_barrier()"] if set(kernel.targets("load")) & set(kernel.targets("store")) else []


class Path(NamedTuple):
    """The loops over one tile. Values have the shape (rows, blocks, block), or 1 in its place."""

    kernel: Kernel
    rows: int
    columns: int
    run: int = 0  # of aligned neighbours, which a thread moves as words
    has_transposed: bool = False

    @property
    def is_aligned(self) -> bool:
        return self.run > 0

    def _is_gathered(self, index: int) -> bool:
        return self.has_transposed and index in (self.kernel.gradient, self.kernel.weight)

    def _is_in_words(self, index: int) -> bool:
        return self.is_aligned and index in vectors(self.kernel) and not self._is_gathered(index)

    @property
    def _runs(self) -> words.Shape:
        return self.rows, self.columns // self.run, self.run

    def _vector_places(self, index: int, is_store: bool = False) -> dict[str, str]:
        """The name and the addresses of each vector of a run."""
        dtype = self.kernel.operands[index].dtype
        pointee = POINTEES["bfloat16" if "int" in dtype else dtype] if is_store else "tl.int32"
        start = f"tl.multiple_of((a{index} >> 4 << 4).to(tl.pointer_type({pointee})), 16)"
        count, most = (bits // int(pointee[-2:]) for bits in (self.run * BITS[dtype], 128))
        within = f"runs * {count} + tl.arange(0, {min(count, most)})[None, None, :]"
        return {f"w{index}_{first}": f"{start} + ({within}) + {first}" for first in range(0, count, most)}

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
        if self._is_gathered(index):
            offset += f" + displacement(({first}).to(tl.int32) + {offset}, channels, taps)"
        return f"p{index} + {first} + ({offset})"

    @property
    def _may_end_in_a_block(self) -> bool:
        return self.kernel.block > 1 and not self.is_aligned

    def _mask(self, index: int) -> str:
        dtype, access, span, _ = self.kernel.operands[index]
        if not self._may_end_in_a_block or span > 1 or access is not Access.EACH:
            return "inside"
        first = f"across * {self.unit} + {self._lanes(2)} * 2"
        return f"inside & ({first} < width)" if is_4_bit(dtype) else "each"

    def _load(self, number: int, index: int, plane: int) -> Iterator[str]:
        if self._is_in_words(index):
            yield from (f"{name} = tl.load({place})" for name, place in self._vector_places(index).items())
            return
        dtype, access, *_ = self.kernel.operands[index]
        mask = {Access.ROW: "in_rows", Access.COLUMN: "in_columns"}.get(access) or self._mask(index)
        yield f"v{number} = " + widened(f"tl.load({self._place(index, plane)}, {mask})", dtype)
        if is_4_bit(dtype):
            low = f"v{number} & 15" if dtype == "uint4" else f"v{number} << 28 >> 28"
            yield f"v{number} = tl.reshape(tl.join({low}, v{number} >> 4), {self.shape})"

    def _store(self, index: int, value: str, plane: int) -> Iterator[str]:
        dtype = self.kernel.operands[index].dtype
        if self._is_in_words(index):
            places = self._vector_places(index, is_store=True)
            value = f"tl.reshape(tl.broadcast_to({value}, {self.shape}), {self._runs})"
            yield from words.packed(value, list(places), self._runs, dtype)
            yield from (f"tl.store({place}, {name}, in_runs)" for name, place in places.items())
            return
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
                terms = f"v{step.args[0]}.to(tl.int32)"
                reducer = "larger" if step.op == "block_max" else "add"
                terms = f"tl.where(each, {terms}, 0)" if self._may_end_in_a_block else terms
                terms = f"tl.broadcast_to({terms}, {self.shape})"
                return [f"v{number} = tl.reduce({terms}, 2, {reducer}, keep_dims=True)"]
        return [f"v{number} = {expression(step, self.kernel.is_low_precision)}"]

    def _instructions(self, level: int, phase: int) -> Iterator[str]:
        levels = loop_levels(self.kernel)
        for number, step in enumerate(self.kernel.instructions):
            if (levels[number], _PHASES.get(step.op, _WORK)) == (level, phase):
                yield from self._instruction(number, step)

    def _summed(self, access: Access) -> list[int]:
        return [i for i in self.kernel.targets("sum") if self.kernel.operands[i].access is access]

    def _zeros(self, access: Access) -> list[str]:
        return [f"sum{index} = tl.full({self.shape}, 0.0, tl.float32)" for index in self._summed(access)]

    def _rows(self) -> Iterator[str]:
        yield f"row = down + tl.arange(0, {self.rows})[:, None, None]"
        yield "in_rows = row < height"
        yield "last = tl.minimum(row, height - 1).to(tl.int64)"
        yield f"row_start = start // {self.unit} + last * (stride // {self.unit})"

    def _columns(self) -> Iterator[str]:
        yield f"column = across * {self.unit} + {self._lanes()}"
        # On the aligned path a block is inside or outside as a whole, so one mask serves codes and scales
        # alike.
        first = f"across * {self.unit} + {self._lanes(self.kernel.block)} * {self.kernel.block}"
        end = "width" if self._may_end_in_a_block else f"width // {self.unit} * {self.unit}"
        yield f"in_columns = {first} < {end}"

    def _unpacked(self) -> Iterator[str]:
        for number, step in enumerate(self.kernel.instructions):
            if step.op == "load" and self._is_in_words(step.value):
                places, dtype = self._vector_places(step.value), self.kernel.operands[step.value].dtype
                if step.value == self.kernel.gradient:
                    yield "if shift != 0:"
                    beyond = f"tl.load({[*places.values()][-1]} + {words.VECTOR_WORDS})"
                    for pair in itertools.pairwise([*places, beyond]):
                        yield from indented(words.shifted(*pair, self._runs, dtype))
                yield from words.unpacked(f"v{number}", list(places), self._runs, dtype)
                yield f"v{number} = tl.reshape(v{number}, {self.shape})"

    def _place_runs(self) -> Iterator[str]:
        """A thread outside the tile reads the last run inside it, which costs less than a mask."""
        yield f"run = across * {self.unit // self.run} + tl.arange(0, {self._runs[1]})[None, :, None]"
        yield f"in_runs = in_rows & (run < width // {self.run})"
        yield f"runs = row_start * {self.unit // self.run} + tl.minimum(run, width // {self.run} - 1)"

    def _patch(self) -> Iterator[str]:
        yield "inside = in_rows & in_columns"
        if self._may_end_in_a_block:
            yield "each = inside & (column < width)"
        yield "units = row_start + across"
        yield from self._place_runs() if self.is_aligned else ()
        yield from self._instructions(_BY_ELEMENT, _READ)
        yield from _overwrites(self.kernel)
        yield from self._unpacked()
        yield from self._instructions(_BY_ELEMENT, _WORK)
        yield from self._instructions(_BY_ELEMENT, _WRITE)

    def _along_rows(self) -> Iterator[str]:
        units = f"(width + {self.unit - 1}) // {self.unit}"
        along = _loop("across", units, self.columns // self.unit, self._columns(), self._patch())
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
        for index in range(len(self.kernel.operands)):
            yield f"p{index} = {pointer(self.kernel, index, f'a{index}')}"
        yield from self._zeros(Access.TENSOR)
        is_flat = self.rows == 1 and not self.kernel.has_rows
        yield from self._along_rows() if is_flat else self._down_columns()
        for index in self._summed(Access.TENSOR):
            yield f"tl.store(p{index} + number, {_added(f'sum{index}', 0, 0, 0)})"


def _added(terms: str, *axes: int) -> str:
    for axis in axes:
        terms = f"tl.reduce({terms}, {axis}, add)"
    return terms
