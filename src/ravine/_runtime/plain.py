"""Which tensors are plain memory, and plain copies of the others."""

import functools

import torch
from torch import Tensor

from ravine._torch import dispatch_keys, has_plain_class, without_dispatch_modes


@functools.cache
def _usual_keys(device: torch.device) -> int:
    with without_dispatch_modes(), torch.inference_mode(False):
        return dispatch_keys(torch.empty(0, device=device))


def holds_its_values(tensor: Tensor) -> bool:
    """Whether torch treats it as it does a new tensor: it is not lazy, sparse, wrapped or simulated."""
    return not dispatch_keys(tensor) & ~_usual_keys(tensor.device)


def is_plain(tensor: Tensor) -> bool:
    return has_plain_class(tensor) and holds_its_values(tensor)


def as_real(tensor: Tensor) -> Tensor:
    """A complex number is a pair of real ones, as in torch's optimizers."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def plain_copy(tensor: Tensor, name: str, like: Tensor | None = None, to_write_back: bool = False) -> Tensor:
    """With the strides of `like`, if that is given and dense."""
    try:
        if like is None:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        else:
            copy = torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
        if to_write_back:  # Better to fail now than after the step.
            tensor.detach().clone().copy_(copy)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A subclass may raise anything.
        raise TypeError(
            f"{name} is a {type(tensor).__name__} that cannot be copied to or from a plain tensor ({error}). "
            "Use a plain one, or the optimizer of the package that made it."
        ) from error
    return copy
