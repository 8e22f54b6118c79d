"""Loaded state shares the checkpoint's memory until it is first used, and is then copied a tensor at a time.

So unless the checkpoint is still held by then, there is never a second copy. And no step writes to a
checkpoint, to another optimizer's state, or to a mapped file that a later save may replace.
"""

import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ravine._distributed import sharding
from ravine._runtime.layout import memory_order
from ravine._runtime.memory import zeros
from ravine._runtime.plain import is_plain

_borrowed: list[weakref.ref[Tensor]] = []
_hooks: list[RemovableHandle] = []


def borrow(tensor: Tensor) -> Tensor:
    if not is_plain(sharding.local(tensor)):
        return tensor.detach().clone()
    if not _hooks:  # The lender may be a live optimizer, which steps first.
        _hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(lambda *_: _copy_all())))
    _borrowed.append(weakref.ref(sharding.local(alias := tensor.detach())))
    return alias


def _copy_all() -> None:
    while _borrowed:
        if (tensor := _borrowed.pop()()) is not None:
            with torch.inference_mode(False):
                like = tensor.shape, memory_order(tensor), tensor.dtype, tensor.device, tensor.is_pinned()
                tensor.data = zeros(*like).copy_(tensor)


def settle() -> None:
    """Comes before state is written to or saved."""
    if _hooks:
        _copy_all()
        _hooks.pop().remove()
