"""Copies of an optimizer with other parameters, on which its own `step` can run without changing it."""

import copy
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ravine import _torch
from ravine._fusion.standins import UnfusableError
from ravine._optimizer.settings import params_of

_NOT_SETTINGS = ("state", "param_groups", "step", "_fusion", "_left_out", "_opt_called")
_DEEPEST = 6


class _Names:
    """One stand-in is for many names."""

    def _refuse(self, *_: Any) -> Any:
        raise UnfusableError("looks at its parameters' names")

    __iter__ = __getitem__ = __len__ = _refuse


def attributes(optimizer: Optimizer) -> dict[str, Any]:
    names = (name for name in vars(optimizer) if name not in _NOT_SETTINGS and not _torch.is_hook_table(name))
    return {name: vars(optimizer)[name] for name in names}


def shared_state(optimizer: Optimizer) -> dict[str, Any]:
    """The entries of `state` that belong to no parameter, such as a count of steps."""
    state: dict[Any, Any] = optimizer.state
    return {key: value for key, value in state.items() if isinstance(key, str)}


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    is_plain = isinstance(value, str | int | float | Tensor | types.NoneType | types.ModuleType)
    if is_plain or callable(value) or depth > _DEEPEST:
        yield value
        return
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    for item in value if isinstance(value, Sequence | set) else getattr(value, "__dict__", {}).values():
        yield from leaves(item, depth + 1)


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """All that it keeps besides its parameters and their state."""
    return [attributes(optimizer), shared_state(optimizer), *map(options_of, optimizer.param_groups)]


def check_self_contained(optimizer: Optimizer) -> None:
    """A clone has other parameters, so whatever else refers to one would be wrong in it."""
    params = set(map(id, params_of(optimizer)))
    for name, value in (item for table in settings(optimizer) for item in table.items()):
        for leaf in leaves(value):
            is_param = id(leaf) in params or (type(leaf) is int and leaf in params)
            if is_param or (isinstance(leaf, Tensor) and leaf.numel() > 1):
                raise UnfusableError(f"keeps parameters or tensors in {name!r}, outside its state")


def clone_of(
    optimizer: Optimizer, cls: type[Optimizer], params: Sequence[Sequence[Tensor]], state: dict[Tensor, Any]
) -> Any:
    clone = object.__new__(cls)
    originals = attributes(optimizer), list(map(options_of, optimizer.param_groups))
    copies, groups = copy.deepcopy(originals, {id(optimizer): clone})
    hooks: dict[str, Any] = {name: OrderedDict() for name in vars(optimizer) if _torch.is_hook_table(name)}
    vars(clone).update(copies | hooks)
    entries: dict[Any, Any] = copy.deepcopy(shared_state(optimizer))
    clone.state = defaultdict(dict, entries | state)
    clone.param_groups = [
        options | {"params": list(members)} | ({"param_names": _Names()} if "param_names" in group else {})
        for options, members, group in zip(groups, params, optimizer.param_groups, strict=True)
    ]
    return clone


def _update(old: dict[Any, Any], new: Mapping[str, Any]) -> None:
    for name, value in new.items():
        kept: Any = old.get(name)
        are_tensors = isinstance(kept, Tensor) and isinstance(value, Tensor)
        if are_tensors and (kept.shape, kept.dtype) == (value.shape, value.dtype):
            kept.detach().copy_(value)  # Its owner may hold a tensor, such as an lr, and change it in place.
        elif not callable(value):
            old[name] = value


def adopt_settings(optimizer: Optimizer, clone: Optimizer) -> None:
    """What the step has changed besides the state, such as a group's count."""
    _update(vars(optimizer), attributes(clone))
    _update(optimizer.state, shared_state(clone))
    for group, stepped in zip(optimizer.param_groups, clone.param_groups, strict=True):
        for name in options_of(group).keys() - stepped.keys():
            del group[name]
        _update(group, options_of(stepped))


def bare_step(cls: type[Optimizer]) -> Any:
    """Without the wrapper that runs hooks."""
    step: Any = cls.step
    return step.__wrapped__ if getattr(step, "hooked", False) else step
