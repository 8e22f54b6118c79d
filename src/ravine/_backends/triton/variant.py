"""What tells one compiled kernel from another."""

from collections.abc import Sequence
from typing import NamedTuple

from ravine._backends.tables import Field, Tables
from ravine._backends.tiles import cut
from ravine._backends.triton.path import VECTOR
from ravine._backends.triton.source import STRIP, Tuning, patch_widths, run_length, source
from ravine._compiler.kernel import Grid, Kernel


def widest_tile(kernel: Kernel, tuning: Tuning) -> int:
    return STRIP if kernel.has_rows else tuning.patches * tuning.patch


class Variant(NamedTuple):
    """The arguments of `source`, in their order."""

    kernel: Kernel
    widths: tuple[int, ...]
    patch: int
    run: int
    has_transposed: bool

    @classmethod
    def of(cls, kernel: Kernel, tables: Tables, tuning: Tuning) -> "Variant":
        is_affected = (kernel.gradient, kernel.weight) != (None, None)
        has_transposed = is_affected and bool((tables.tensors[:, Field.TAPS] > 1).any())
        widths = patch_widths(kernel, tables.tiles, tuning.patch)
        return cls(kernel, widths, tuning.patch, run_length(kernel, tuning), has_transposed)

    @classmethod
    def for_grids(cls, kernel: Kernel, grids: Sequence[Grid], tuning: Tuning) -> "Variant":
        tiling = cut(grids, tuning.patches * tuning.patch, widest_tile(kernel, tuning), set())
        return cls.of(kernel, Tables(kernel, grids, tiling.tiles), tuning)

    def with_shorter_runs(self) -> list["Variant"]:
        """Itself, and then those that need fewer registers."""
        return [self._replace(run=self.run >> n) for n in range((self.run // VECTOR).bit_length())]

    def source(self) -> str:
        return source(*self)
