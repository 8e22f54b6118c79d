"""Tells differences of rounding from wrong results.

A GPU may fuse a product with a sum, divide approximately, and flush denormals when it does. Now and then that
tips a rounding to the next code, or gives a block another scale and with it other codes.
"""

import torch
from torch import Tensor

from ravine._compiler.expr import is_4_bit
from ravine._compiler.kernel import Operand

_TOLERANCE = 1e-5  # of a value plus the median, since terms may cancel
_SUM_TOLERANCE = 1e-4  # of the largest sum, since the order of addition differs
_RARE = 0.02
# Codes may be off by one this often, since a compensated weight's byte is nearly as fine as fp32. Rounding
# without noise would change a quarter of them.
_NEIGHBOURS = 0.2


def _numbers(buffer: Tensor, dtype: str) -> Tensor:
    """A row for each entry. Shifting an int8 keeps its sign."""
    parts = [buffer << 4 >> 4, buffer >> 4] if is_4_bit(dtype) else [buffer]
    return torch.stack(parts, 1).double()


def nearer(actual: Tensor, kept: Tensor, flushed: Tensor) -> Tensor:
    """For each entry, the better of the results with denormals kept and flushed."""
    is_nearer = (actual.double() - flushed).abs() < (actual.double() - kept).abs()
    return flushed.where(is_nearer | (actual == flushed), kept)


def suspects(actual: Tensor, expected: Tensor, written: Tensor, operand: Operand, is_sum: bool) -> Tensor:
    """The entries that are off by more than a last place, or all if rounding cannot explain what differs."""
    found, wanted = _numbers(actual, operand.dtype), _numbers(expected, operand.dtype)
    differs = ~torch.isclose(found, wanted, rtol=0, atol=0, equal_nan=True)
    error, size = (found - wanted).abs().where(differs, 0), wanted.nan_to_num(0, 0, 0).abs()
    if differs[~written].any() or not error.isfinite().all():
        return torch.ones_like(written)
    if not differs.any():
        return torch.zeros_like(written)
    if actual.is_floating_point():
        slack = _SUM_TOLERANCE * size.max() if is_sum else _TOLERANCE * (size + size[written].median())
        off, far, share = error > slack, error > slack + torch.finfo(actual.dtype).eps * size, _RARE
    else:
        off, far, share = differs, error > 1, _NEIGHBOURS
    is_common = off[written].double().mean() > share or far[written].double().mean() > _RARE
    return far.any(1) | is_common
