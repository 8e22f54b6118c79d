"""Prints the function that each thread runs: take the next tiles, and call `@span` on their rows."""

import enum

from ravine._backends.llvm.builder import read_words
from ravine._backends.llvm.memory import is_vector
from ravine._backends.llvm.span import span_text
from ravine._backends.llvm.transposing import BUFFERED, Mover
from ravine._backends.tables import Field
from ravine._backends.tiles import Tile
from ravine._compiler.expr import BITS
from ravine._compiler.kernel import Access, Kernel

_ROWS_AHEAD, _COLUMNS_AHEAD = 8, 64


class Job(enum.IntEnum):
    """The 64-bit words that `@run` gets a pointer to."""

    NEXT_TILE = 0
    END_TILE = 1
    TILES_AT_ONCE = 2
    FLUSHES_DENORMALS = 3
    INDICES = 4  # the address of the rows to step, for an indexed kernel
    INDEX_COUNT = 5
    TILES = 6
    TENSORS = 7
    SCALARS = 8
    MOVERS = 9


# torch.set_flush_denormal reaches only the calling thread, so a result would depend on who took its tile.
_TAKE_CALLERS_MODE = """
%mode.at = alloca i32
call void @llvm.x86.sse.stmxcsr(ptr %mode.at)
%own_mode = load i32, ptr %mode.at
%keeping = and i32 %own_mode, -32833
%flushing = or i32 %own_mode, 32832
%flushes = icmp ne i64 %flushes_denormals, 0
%mode = select i1 %flushes, i32 %flushing, i32 %keeping
store i32 %mode, ptr %mode.at
call void @llvm.x86.sse.ldmxcsr(ptr %mode.at)
"""
_RESTORE_MODE = "store i32 %own_mode, ptr %mode.at\ncall void @llvm.x86.sse.ldmxcsr(ptr %mode.at)"
_MODE_DECLARATIONS = "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)"


def _bytes(name: str, entries: str, kernel: Kernel, index: int) -> str:
    operand = kernel.operands[index]
    entry, span = max(BITS[operand.dtype] // 8, 1) * operand.planes, operand.per_entry
    return (
        f"%{name}.up = add i64 {entries}, {span - 1}\n%{name}.entries = udiv i64 %{name}.up, {span}\n"
        f"%{name} = mul i64 %{name}.entries, {entry}"
    )


def _row_pointers(kernel: Kernel, buffered: list[int]) -> str:
    reads = {Access.EACH: "%element", Access.ROW: "%row", Access.COLUMN: "%column", Access.TENSOR: "0"}
    sums = {Access.ROW: "%row", Access.COLUMN: "%partial_column", Access.TENSOR: "%number"}
    starts = {index: sums[kernel.operands[index].access] for index in kernel.targets("sum")}
    starts |= {} if kernel.gradient is None else {kernel.gradient: "%gradient_element"}
    return "\n".join(
        _bytes(f"skip{index}", starts.get(index, reads[operand.access]), kernel, index)
        + f"\n%stored{index} = getelementptr i8, ptr %base{index}, i64 %skip{index}"
        + f"\n%p{index} = select i1 {'%is_transposed' if index in buffered else 'false'}, "
        + f"ptr {f'%buffer{index}' if index in buffered else 'null'}, ptr %stored{index}"
        for index, operand in enumerate(kernel.operands)
    )


def _listed_row(kernel: Kernel) -> str:
    """Looks the row up, and asks for the start of a later one, which the processor cannot foresee."""
    lines = [
        "%list = inttoptr i64 %indices to ptr",
        f"%ahead = add i64 %turn, {_ROWS_AHEAD}\n%last_turn = sub i64 %index_count, 1",
        "%later_turn = call i64 @llvm.umin.i64(i64 %ahead, i64 %last_turn)",
        "%row.at = getelementptr i64, ptr %list, i64 %turn\n%row = load i64, ptr %row.at",
        "%later.at = getelementptr i64, ptr %list, i64 %later_turn\n%later = load i64, ptr %later.at",
        "%later_element = mul i64 %later, %tensor_columns",
    ]
    for index, operand in enumerate(kernel.operands):
        if operand.access is Access.EACH and index != kernel.gradient:
            lines.append(_bytes(f"later{index}", "%later_element", kernel, index))
            lines.append(f"%coming{index} = getelementptr i8, ptr %base{index}, i64 %later{index}")
            for byte in range(0, _COLUMNS_AHEAD * BITS[operand.dtype] // 8 // operand.span, 64):
                lines.append(f"%coming{index}.{byte} = getelementptr i8, ptr %coming{index}, i64 {byte}")
                lines.append(f"call void @llvm.prefetch.p0(ptr %coming{index}.{byte}, i32 0, i32 3, i32 1)")
    return "\n".join(lines)


def _moves(kernel: Kernel, label: str, movers: dict[Mover, int | None]) -> str:
    """Copies a piece of the transposed operands between their tensors and buffers in the grid's order."""
    calls = [
        f"""{read_words("own_movers", "ptr", **{mover.name: mover})}
%{mover.name}.first = mul i64 %element, {kernel.operands[index].planes}
%{mover.name}.count = mul i64 %piece, {kernel.operands[index].planes}
call void %{mover.name}(ptr %buffer{index}, ptr %base{index}, i64 %{mover.name}.first,
  i64 %{mover.name}.count, i64 %tensor_channels, i64 %tensor_taps)"""
        for mover, index in movers.items()
        if index is not None
    ]
    branch = f"br i1 %is_transposed, label %{label}, label %{label}.done"
    return "\n".join([branch, f"{label}:", *calls, f"br label %{label}.done", f"{label}.done:"])


def _call(pointers: list[str], vectors: str, first: str, counted: str) -> str:
    arguments = "".join(f"ptr {pointer}, " for pointer in pointers)
    return f"call void @span({arguments}ptr %own_scalars, i64 {vectors}, i32 {first}, i32 {counted})"


def _tail(kernel: Kernel) -> str:
    """Runs the last few entries of a row through padded copies, so that one loop serves for all."""
    written = kernel.targets("store") + kernel.targets("sum")
    before, after, pointers = [], [], []
    for index, operand in enumerate(kernel.operands):
        pointers.append(f"%pad{index}" if is_vector(operand) else f"%p{index}")
        if is_vector(operand):
            copy = "call void @llvm.memcpy.p0.p0.i64(ptr {}, ptr {}, i64 %left{}, i1 false)"
            before += [
                _bytes(f"done{index}", "%whole", kernel, index),
                _bytes(f"left{index}", "%rest", kernel, index),
                f"%tail{index} = getelementptr i8, ptr %p{index}, i64 %done{index}",
                copy.format(f"%pad{index}", f"%tail{index}", index),
            ]
            if index in written:
                after.append(copy.format(f"%tail{index}", f"%pad{index}", index))
    call = _call(pointers, "1", "%tail_position", "%rest32")
    narrowed = "%whole32 = trunc i64 %whole to i32", "%rest32 = trunc i64 %rest to i32"
    return "\n".join([*before, *narrowed, "%tail_position = add i32 %position32, %whole32", call, *after])


def module_text(
    kernel: Kernel,
    lanes: int,
    is_x86: bool,
    has_tails: bool,
    has_transposed: bool,
    has_avx512: bool,
    is_indexed: bool,
) -> str:
    """If it is indexed, a tile's rows are places in the job's list, and rows of the gradient alone."""
    operands = range(len(kernel.operands))
    pads = "\n".join(
        f"%pad{index} = alloca {(pad := f'[{lanes * operand.planes} x i32]')}, align 64\n"
        f"store {pad} zeroinitializer, ptr %pad{index}"
        for index, operand in enumerate(kernel.operands)
        if is_vector(operand)
    )
    buffered = [index for index in (kernel.gradient, kernel.weight) if index is not None and has_transposed]
    longest = BUFFERED // max(operand.planes for operand in kernel.operands) // 32 * 32
    read = {Mover.GRADIENT_IN: kernel.gradient, Mover.WEIGHT_IN: kernel.weight}
    written = {Mover.WEIGHT_OUT: kernel.weight if kernel.weight in kernel.targets("store") else None}
    buffers = "\n".join(f"%buffer{index} = alloca [{BUFFERED} x i32], align 64" for index in buffered)
    return f"""
{span_text(kernel, lanes, has_tails, has_avx512)}
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @llvm.umin.i64(i64, i64)
{_MODE_DECLARATIONS * is_x86}
attributes #0 = {{ noinline nounwind "min-legal-vector-width"="512" }}

define void @run(ptr %job) nounwind {{
entry:
{pads}
{buffers}
{read_words("job", **{word.name.lower(): word for word in Job if Job.NEXT_TILE < word < Job.TILES})}
{read_words("job", "ptr", **{word.name.lower(): word for word in Job if word >= Job.TILES})}
{_TAKE_CALLERS_MODE * is_x86}
br label %take
take:
%first_taken = atomicrmw add ptr %job, i64 %tiles_at_once monotonic
%end_taken = add i64 %first_taken, %tiles_at_once
br label %each_tile
each_tile:
%taken = phi i64 [%first_taken, %take], [%next_taken, %tile_done]
%any = icmp slt i64 %taken, %end_tile
br i1 %any, label %look, label %finish
look:
%this_tile = getelementptr [{len(Tile)} x i64], ptr %tiles, i64 %taken
{read_words("this_tile", **{field.name.lower(): field for field in Tile})}
%this_tensor = getelementptr [{len(Field) + len(operands)} x i64], ptr %tensors, i64 %tensor
{read_words("this_tensor", **{f"tensor_{field.name.lower()}": field for field in Field})}
%has_work = icmp ne i64 %tensor_is_active, 0
br i1 %has_work, label %tile, label %tile_done
tile:
{read_words("this_tensor", "ptr", **{f"base{index}": len(Field) + index for index in operands})}
%own_scalars = getelementptr [{len(kernel.scalars)} x i32], ptr %scalars, i64 %tensor
%own_movers = getelementptr [{len(Mover)} x ptr], ptr %movers, i64 %tensor
%is_transposed = icmp sgt i64 %tensor_taps, {1 if buffered else 2**62}
%longest = select i1 %is_transposed, i64 {longest}, i64 %columns
%matrix_start = mul i64 %matrix, %tensor_columns
%band_start = mul i64 %band, %tensor_columns
%tile_end = add i64 %first_row, %rows
%end_row = call i64 @llvm.umin.i64(i64 %tile_end, i64 {"%index_count" if is_indexed else -1})
%end_column = add i64 %first_column, %columns
br label %each_piece
each_piece:
%start = phi i64 [%first_column, %tile], [%next_start, %piece_done]
%remaining = sub i64 %end_column, %start
%piece = call i64 @llvm.umin.i64(i64 %remaining, i64 %longest)
%column = add i64 %matrix_start, %start
%partial_column = add i64 %band_start, %start
%piece_position = add i64 %tensor_first_position, %start
%rest = urem i64 %piece, {lanes}
%whole = sub i64 %piece, %rest
%whole_vectors = udiv i64 %piece, {lanes}
br label %each_row
each_row:
%turn = phi i64 [%first_row, %each_piece], [%next_row, %row_done]
{_listed_row(kernel) if is_indexed else "%row = add i64 %turn, 0"}
%gradient_start = mul i64 %turn, %tensor_columns
%gradient_element = add i64 %gradient_start, %start
%row_start = mul i64 %row, %tensor_columns
%element = add i64 %row_start, %start
%row_position = mul i64 %row, %tensor_row_stride
%position = add i64 %piece_position, %row_position
%position32 = trunc i64 %position to i32
{_row_pointers(kernel, buffered)}
{_moves(kernel, "read", read) if buffered else ""}
%has_whole = icmp ne i64 %whole, 0
br i1 %has_whole, label %vectors, label %vectors_done
vectors:
{_call([f"%p{index}" for index in operands], "%whole_vectors", "%position32", str(lanes))}
br label %vectors_done
vectors_done:
%has_rest = icmp ne i64 %rest, 0
br i1 %has_rest, label %tail, label %tail_done
tail:
{_tail(kernel) if has_tails else ""}
br label %tail_done
tail_done:
{_moves(kernel, "write", written) if buffered else ""}
br label %row_done
row_done:
%next_row = add i64 %turn, 1
%more_rows = icmp slt i64 %next_row, %end_row
br i1 %more_rows, label %each_row, label %piece_done
piece_done:
%next_start = add i64 %start, %piece
%more_pieces = icmp slt i64 %next_start, %end_column
br i1 %more_pieces, label %each_piece, label %tile_done
tile_done:
%next_taken = add i64 %taken, 1
%more_taken = icmp slt i64 %next_taken, %end_taken
br i1 %more_taken, label %each_tile, label %take
finish:
{_RESTORE_MODE * is_x86}
ret void
}}
"""
