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

_NOT_SETTINGS = ("state", "param_groups", "step", "_fusion", "_left_out", "_opt_called")
_DEEPEST = 6


class _Names:
    """One stand-in is for many names."""

    def _refuse(self, *_: Any) -> Any:
        raise UnfusableError("looks at its parameters' names")

    __iter__ = __getitem__ = __len__ = _refuse


def attributes(optimizer: Optimizer) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _NOT_SETTINGS and not _torch.is_hook_table(name)
    }


def shared_state(optimizer: Optimizer) -> dict[str, Any]:
    """The entries of `state` that belong to no parameter, such as a count of steps."""
    state: dict[Any, Any] = optimizer.state
    return {key: value for key, value in state.items() if isinstance(key, str)}


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if (
        isinstance(value, str | int | float | Tensor | types.NoneType)
        or callable(value)
        or isinstance(value, types.ModuleType)
        or depth > _DEEPEST
    ):
        yield value
    else:
        items = (
            [*value, *value.values()]
            if isinstance(value, Mapping)
            else value
            if isinstance(value, Sequence | set)
            else getattr(value, "__dict__", {}).values()
        )
        for item in items:
            yield from leaves(item, depth + 1)


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def check_self_contained(optimizer: Optimizer) -> None:
    """A clone has other parameters, so whatever else refers to one would be wrong in it."""
    params = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for name, value in [
        *attributes(optimizer).items(),
        *shared_state(optimizer).items(),
        *(each for group in optimizer.param_groups for each in options_of(group).items()),
    ]:
        for leaf in leaves(value):
            if (
                id(leaf) in params
                or (type(leaf) is int and leaf in params)
                or (isinstance(leaf, Tensor) and leaf.numel() > 1)
            ):
                raise UnfusableError(f"keeps parameters or tensors in {name!r}, outside its state")


def clone_of(
    optimizer: Optimizer,
    cls: type[Optimizer],
    params: Sequence[Sequence[Tensor]],
    state: Mapping[Tensor, Any],
) -> Any:
    clone = object.__new__(cls)
    own, groups = copy.deepcopy(
        (attributes(optimizer), list(map(options_of, optimizer.param_groups))), {id(optimizer): clone}
    )
    vars(clone).update(own, **{name: OrderedDict() for name in vars(optimizer) if _torch.is_hook_table(name)})
    entries: dict[Any, Any] = copy.deepcopy(shared_state(optimizer))
    clone.state = defaultdict(dict, entries | dict(state))
    clone.param_groups = [
        options | {"params": list(members)} | ({"param_names": _Names()} if "param_names" in group else {})
        for options, members, group in zip(groups, params, optimizer.param_groups, strict=True)
    ]
    return clone


def _update(old: dict[Any, Any], new: Mapping[str, Any]) -> None:
    for name, value in new.items():
        # Its owner may hold a tensor, such as an lr, and change it in place.
        if (
            isinstance(kept := old.get(name), Tensor)
            and isinstance(value, Tensor)
            and (kept.shape, kept.dtype) == (value.shape, value.dtype)
        ):
            kept.detach().copy_(value)
        elif not callable(value):
            old[name] = value


def adopt_settings(optimizer: Optimizer, clone: Optimizer) -> None:
    """What the step has changed besides the state, such as a group's count."""
    _update(vars(optimizer), attributes(clone))
    _update(optimizer.state, shared_state(clone))
    for group, own in zip(optimizer.param_groups, clone.param_groups, strict=True):
        for name in options_of(group).keys() - own.keys():
            del group[name]
        _update(group, options_of(own))


def own_step(cls: type[Optimizer]) -> Any:
    """Without the wrapper that runs hooks."""
    step: Any = cls.step
    return step.__wrapped__ if getattr(step, "hooked", False) else step
