"""Reads an array that starts between two 16-byte boundaries with aligned 128-bit loads.

FSDP2's and DDP's gradients are such views of a larger buffer. A thread loads the vectors on both sides of
its entries and moves those into place in its registers. Both vectors hold an entry of the array, so the
loads stay in memory that is mapped.
"""

from collections.abc import Iterator

Shape = tuple[int, int, int]


def entries_per_vector(dtype: str) -> int:
    return 4 if dtype == "float32" else 8


def _taken_apart(value: str, name: str, shape: Shape, first: int, count: int, step: int = 1) -> Iterator[str]:
    """Defines `name` + i, for the i-th entry of each vector, from `first` on."""
    if step == count:
        yield f"{name}{first} = {value}"
        return
    even, odd = (f"{name}_{step}_{start}" for start in (first, first + step))
    yield f"{even}, {odd} = tl.split(tl.reshape({value}, {(*shape[:2], shape[2] // step // 2, 2)}))"
    yield from _taken_apart(even, name, shape, first, count, 2 * step)
    yield from _taken_apart(odd, name, shape, first + step, count, 2 * step)


def _joined(entries: list[str], shape: Shape) -> str:
    if len(entries) == 1:
        return entries[0]
    half = (*shape[:2], shape[2] // 2)
    return f"tl.reshape(tl.join({_joined(entries[::2], half)}, {_joined(entries[1::2], half)}), {shape})"


def shifted(value: str, following: str, shape: Shape, count: int) -> Iterator[str]:
    """Moves the entries of `value` down by `shift`, and fills up with those of the following vectors."""
    yield from _taken_apart(value, "entry", shape, 0, count)
    yield from _taken_apart(following, "entry", shape, count, count)
    by = count
    while by := by // 2:
        for place in range(count + by - 1):
            yield f"entry{place} = tl.where((shift & {by}) != 0, entry{place + by}, entry{place})"
    yield f"{value} = {_joined([f'entry{place}' for place in range(count)], shape)}"
