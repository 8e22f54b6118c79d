"""Loaded state shares the checkpoint's memory until the next step, and is copied only if that is still held.

So loading needs no second copy, and no step writes to a checkpoint or to another optimizer's state.
"""

import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ravine._distributed import sharding
from ravine._runtime.plain import is_plain
from ravine._torch import shares_its_storage

_borrowed: list[weakref.ref[Tensor]] = []
_hooks: list[RemovableHandle] = []


def borrow(tensor: Tensor) -> Tensor:
    if not is_plain(sharding.local(tensor)):
        return tensor.detach().clone()
    if not _hooks:  # The lender may be a live optimizer, which steps first.
        _hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(lambda *_: _copy_shared())))
    _borrowed.append(weakref.ref(sharding.local(alias := tensor.detach())))
    return alias


def _copy_shared() -> None:
    while _borrowed:
        if (tensor := _borrowed.pop()()) is not None and shares_its_storage(tensor):
            tensor.data = tensor.clone()


def settle() -> None:
    """Comes before any write to state."""
    if _hooks:
        _copy_shared()
        _hooks.pop().remove()
