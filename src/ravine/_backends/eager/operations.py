"""A kernel's operations in torch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ravine._expressions.kernel import Access

_SUMMED_DIMS = {Access.TENSOR: (0, 1, 2, 3), Access.ROW: (2, 3), Access.COLUMN: (1,)}
_RUN = 512


def _shift_zeros_in(x: Tensor, amount: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.bitwise_right_shift(x, amount, out=out).bitwise_and_((1 << 32 - int(amount)) - 1)


def _sqrt(x: Tensor, out: Tensor | None = None) -> Tensor:
    """torch's CPU root may be off in the last bit, which would tell this back end from the others."""
    if not (x.is_cpu and type(x) is Tensor):
        return torch.sqrt(x, out=out)
    out = torch.empty_like(x) if out is None else out
    with np.errstate(invalid="ignore"):
        np.sqrt(x.detach().numpy(), out=out.numpy())
    return out


# These can write their result `out`, also over an argument.
WRITERS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "mod": torch.remainder,
    "abs": torch.abs,
    "sqrt": _sqrt,
    "sign": torch.sign,
    "max": torch.maximum,
    "min": torch.minimum,
    "lt": torch.lt,
    "le": torch.le,
    "eq": torch.eq,
    "where": torch.where,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": _shift_zeros_in,
}
VIEWS: dict[str, Callable[..., Tensor]] = {
    "to_bits": lambda x: x.float().view(torch.int32),
    "from_bits": lambda x: x.view(torch.float32),
}
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **WRITERS,
    **VIEWS,
    **dict.fromkeys(("to_int", "to_float"), lambda x: x),  # Every result is cast to its kind.
    "block_max": lambda x: x.amax(-1, keepdim=True),
}


def summed(terms: Tensor, keep: Access) -> Tensor:
    """torch splits a sum with a single result among its threads, so that one goes by runs."""
    dims = _SUMMED_DIMS[keep]
    if (
        terms.is_cpu
        and terms.numel() > _RUN
        and all(n == 1 or dim in dims for dim, n in enumerate(terms.shape))
    ):
        flat, whole = terms.reshape(-1), terms.numel() // _RUN * _RUN
        total = flat[:whole].view(-1, _RUN).sum(1).sum()
        return total + flat[whole:].sum() if whole < len(flat) else total
    return terms.sum(dims, keepdim=True)
