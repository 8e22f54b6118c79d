"""Prints how a thread unpacks its run of neighbouring entries from 32-bit words, and packs it again.

Left to itself, Triton lays each dtype out in its own way and moves values through shared memory.
"""

from collections.abc import Iterator

from ravine._backends.triton.operations import AS_FLOAT, narrowed, widened
from ravine._compiler.expr import BITS

Shape = tuple[int, int, int]  # rows, runs, and what a run has
VECTOR_WORDS = 4


def _halved(shape: Shape) -> Shape:
    return *shape[:2], shape[2] // 2


def _taken_apart(value: str, names: list[str], shape: Shape, are_dealt: bool = True) -> Iterator[str]:
    """Deals a run's entries out to these names in turn, or else cuts it into consecutive pieces."""
    if len(names) == 1:
        yield f"{names[0]} = {value}"
        return
    half, middle = _halved(shape), len(names) // 2
    parts, pairs = (names[::2], names[1::2]), f"tl.reshape({value}, {(*half, 2)})"
    if not are_dealt:
        parts = names[:middle], names[middle:]
        pairs = f"tl.permute(tl.reshape({value}, {(*half[:2], 2, half[2])}), (0, 1, 3, 2))"
    yield f"{parts[0][0]}_{middle}, {parts[1][0]}_{middle} = tl.split({pairs})"
    for part in parts:
        yield from _taken_apart(f"{part[0]}_{middle}", part, half, are_dealt)


def _joined(parts: list[str], shape: Shape, are_dealt: bool = True) -> str:
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    halves = (parts[::2], parts[1::2]) if are_dealt else (parts[:middle], parts[middle:])
    pairs = f"tl.join({', '.join(_joined(half, _halved(shape), are_dealt) for half in halves)})"
    return f"tl.reshape({pairs if are_dealt else f'tl.permute({pairs}, (0, 1, 3, 2))'}, {shape})"


def shifted(vector: str, following: str, shape: Shape, dtype: str) -> Iterator[str]:
    """Moves a vector down by `shift` bytes, and fills up from the following one.

    FSDP2's and DDP's gradients start anywhere in a buffer. Both vectors hold an entry of the array, so the
    loads stay in memory that is mapped.
    """
    shape, names = (*shape[:2], VECTOR_WORDS), [f"word{place}" for place in range(2 * VECTOR_WORDS)]
    yield from _taken_apart(vector, names[:VECTOR_WORDS], shape)
    yield from _taken_apart(following, names[VECTOR_WORDS:], shape)
    for by in (2, 1, 0)[: 2 if dtype == "float32" else 3]:
        for place in range(VECTOR_WORDS + by):
            moved = names[place + by] if by else f"word{place} >> 16 & 0xFFFF | word{place + 1} << 16"
            yield f"word{place} = tl.where((shift & {4 * by or 2}) != 0, {moved}, word{place})"
    yield f"{vector} = {_joined(names[:VECTOR_WORDS], shape)}"


def _entry(dtype: str, first: int) -> str:
    bits = BITS[dtype]
    if dtype == "float16":
        return widened(f"(words >> {first}).to(tl.int16).to(tl.float16, bitcast=True)", dtype)
    if "float" in dtype:
        return ("(words & upper_half)" if first else f"(words << {32 - bits})") + AS_FLOAT
    if dtype[0] == "u":
        return f"(words >> {first} & {(1 << bits) - 1})"
    return f"(words << {32 - bits - first} >> {32 - bits})"


def unpacked(name: str, vectors: list[str], shape: Shape, dtype: str) -> Iterator[str]:
    yield f"words = {_joined(vectors, (*shape[:2], shape[2] * BITS[dtype] // 32), False)}"
    yield f"{name} = {_joined([_entry(dtype, first) for first in range(0, 32, BITS[dtype])], shape)}"


def packed(value: str, vectors: list[str], shape: Shape, dtype: str) -> Iterator[str]:
    """Codes are gathered in the upper half of a word, where they were made, and stored as 16-bit integers."""
    bits, is_code = BITS[dtype], "int" in dtype
    value = f"({value} << 16)" if is_code else value
    while bits < 16:
        yield from _taken_apart(value, ["low", "high"], shape)
        value, bits, shape = f"(low + (high << {bits}))", 2 * bits, _halved(shape)
    stored = f"({value} >> 16).to(tl.int16)" if is_code else narrowed(value, dtype)
    yield from _taken_apart(stored, vectors, shape, False)
