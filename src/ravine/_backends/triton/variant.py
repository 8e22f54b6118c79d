"""What tells one compiled kernel from another."""

from collections.abc import Sequence
from typing import NamedTuple

from ravine._backends.interface import Integers
from ravine._backends.tiles import cut
from ravine._backends.triton.source import STRIP, Tuning, has_rows, patch_widths, source
from ravine._expressions.kernel import Grid, Kernel


def widest_tile(kernel: Kernel, tuning: Tuning) -> int:
    return STRIP if has_rows(kernel) else tuning.patches * tuning.patch


class Variant(NamedTuple):
    """The arguments of `source`, in their order."""

    kernel: Kernel
    widths: tuple[int, ...]
    patch: int

    @classmethod
    def of(cls, kernel: Kernel, tiles: Integers, tuning: Tuning) -> "Variant":
        return cls(kernel, patch_widths(kernel, tiles, tuning.patch), tuning.patch)

    @classmethod
    def for_grids(cls, kernel: Kernel, grids: Sequence[Grid], tuning: Tuning) -> "Variant":
        tiling = cut(grids, tuning.patches * tuning.patch, widest_tile(kernel, tuning), set())
        return cls.of(kernel, tiling.tiles, tuning)

    def source(self) -> str:
        return source(*self)
