"""Which matrices a parameter holds, as a group's option `matrices` says.

    stack                               the last two dimensions are a matrix, as for stacked experts
    rows 3                              three equal blocks of rows, as for a fused QKV projection
    stack columns 512 128 128           blocks of these widths, in each matrix of a stack
    4x32x64: stack; 96x32: rows 3       for the parameters of these shapes only

By default a parameter is one matrix, with a row for each index of its first dimension.
"""

import functools
import math
import re
from typing import NamedTuple

from torch import Tensor

_ENTRY = re.compile(r"(?:(\d+(?:x\d+)+) ?:)? ?(stack)? ?(?:(rows|columns)((?: [1-9]\d{0,8})+))?")


class Matrices(NamedTuple):
    whole: tuple[int, int, int]  # as a stack
    dim: int
    sizes: tuple[int, ...]  # of the blocks along that

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(size, self.whole[2]) if self.dim == 1 else (self.whole[1], size) for size in self.sizes]

    def blocks(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Views of a contiguous tensor, each a stack."""
        stack = tensor.view(self.whole)
        return stack.split(self.sizes, self.dim) if len(self.sizes) > 1 else (stack,)


@functools.lru_cache(4096)
def matrices_of(shape: tuple[int, ...], text: str | None) -> Matrices:
    """Says which matrices a parameter holds. Raises ValueError if the text does not fit the shape.

    Args:
        shape: The parameter's shape.
        text: The `matrices` of `Step.apply`, such as "stack" or "rows 3". None is one matrix.

    Example:
        >>> rules.matrices_of((96, 64), "rows 3")
        Matrices(whole=(1, 96, 64), dim=1, sizes=(32, 32, 32))
    """
    entries = [_ENTRY.fullmatch(" ".join(each.lower().split())) for each in (text or "").split(";")]
    if not all(entries):
        raise ValueError(
            f'Cannot read matrices={text!r}. Write it like "stack", "rows 3" or "stack columns 512 128".'
        )
    by_shape = {entry[1]: entry.groups()[1:] for entry in entries if entry and entry[0]}
    is_stack, axis, numbers = by_shape.get("x".join(map(str, shape)), by_shape.get(None, (None, None, None)))
    shape = (1,) * (2 - len(shape)) + shape
    whole = (math.prod(shape[:-2]), shape[-2], shape[-1]) if is_stack else (1, shape[0], math.prod(shape[1:]))
    dim, sizes = 2 if axis == "columns" else 1, tuple(map(int, (numbers or "1").split()))
    if len(sizes) == 1 and whole[dim] % sizes[0] == 0:
        sizes = (whole[dim] // sizes[0],) * (sizes[0] if whole[dim] else 1)
    elif len(sizes) == 1 or sum(sizes) != whole[dim]:
        raise ValueError(
            f"matrices={text!r} does not divide the {whole[dim]} {axis} of a parameter of shape {shape}. "
            "Give that parameter a group of its own."
        )
    return Matrices(whole, dim, sizes)
