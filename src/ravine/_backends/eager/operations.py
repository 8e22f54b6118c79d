"""A kernel's operations in torch."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ravine._compiler.kernel import Access

_SUMMED_DIMS = {Access.TENSOR: (1, 2, 3, 4), Access.ROW: (3, 4), Access.COLUMN: (2,)}
_RUN = 512
LARGEST_SERIAL_SUM = 1 << 14
_ONE = torch.from_numpy(np.array(1, np.float32))


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """Some operations would copy a CPU scalar to the device, and wait for it to get there."""
    return x if x.device == device else torch.full((), x.item(), dtype=x.dtype, device=device)


def _where(*args: Tensor, out: Tensor | None = None) -> Tensor:
    device = next((arg.device for arg in args if not arg.is_cpu), args[0].device)
    condition, if_true, if_false = (on_device(arg, device) for arg in args)
    if out is None:
        return torch.where(condition, if_true, if_false)
    return torch.where(condition, if_true, if_false, out=out)


def _scaled_sum(sign: int, x: Tensor, y: Tensor, scale: Tensor, out: Tensor | None = None) -> Tensor:
    if scale.ndim or not scale.is_cpu or not (x.ndim and y.ndim):
        return torch.add(x, y * scale, alpha=sign, out=out)
    if x.is_cpu:  # With `alpha`, torch would not round the product as the kernels do.
        return torch.addcmul(x, y, _ONE, value=sign * scale.item(), out=out)
    return torch.add(x, y, alpha=sign * scale.item(), out=out)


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
    "add_scaled": partial(_scaled_sum, 1),
    "sub_scaled": partial(_scaled_sum, -1),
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
    "where": _where,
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
    "block_count": lambda x: x.sum(-1, keepdim=True, dtype=torch.int32),
}


def summed(terms: Tensor, keep: Access) -> Tensor:
    """torch splits a sum with a single result among its threads, so that one goes by runs."""
    dims = _SUMMED_DIMS[keep]
    is_large = terms.is_cpu and terms.numel() > LARGEST_SERIAL_SUM
    if is_large and all(n == 1 or dim in dims for dim, n in enumerate(terms.shape)):
        flat, whole = terms.reshape(-1), terms.numel() // _RUN * _RUN
        total = flat[:whole].view(-1, _RUN).sum(1).sum()
        return total + flat[whole:].sum() if whole < len(flat) else total
    return terms.sum(dims, keepdim=True)
