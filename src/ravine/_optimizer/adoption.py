"""A group is its user's own dict, as in torch, so that later changes to that dict count.

The dict then holds this optimizer's defaults too, which must not pass for its user's if it is used again.
"""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ravine._optimizer.added import RULE_KEY
from ravine._optimizer.settings import Group

_PARAMETERS = ("params", "param_names")


class _Params(list[Tensor]):
    """The dict's parameters, with its history. No checkpoint or log takes this entry as it is."""

    group_id: int
    owner: weakref.ref[Optimizer]
    written: Group
    filled: Group
    running: Collection[str]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


def _history(group: Any) -> _Params | None:
    params = group.get("params") if isinstance(group, dict) else None
    return params if isinstance(params, _Params) and params.group_id == id(group) else None


def copy_if_param_groups(params: Any) -> Any:
    """Copies another optimizer's `param_groups`, whose settings all carry over."""
    history = _history(params[0]) if isinstance(params, list) and params else None
    is_its_list = history is not None and getattr(history.owner(), "param_groups", None) is params
    return list(map(dict, params)) if is_its_list else params


def as_written(group: Mapping[str, Any]) -> Group:
    """Without what an earlier optimizer or its scheduler has put there."""
    if (history := _history(group)) is None:
        return dict(group)
    is_scheduled = "initial_lr" in group and "initial_lr" not in history.written
    changed = (key for key, value in group.items() if value is not history.filled.get(key, history))
    edited = () if is_scheduled else set(changed) - set(history.running)
    return history.written | {key: group[key] for key in (*edited, *_PARAMETERS) if key in group}


def adopt(optimizer: Optimizer, given: Mapping[str, Any], written: Group, running: Collection[str]) -> None:
    """Puts the user's dict in the place of the optimizer's last group. An earlier owner keeps a copy."""
    history, group = _history(given), optimizer.param_groups[-1]
    is_anothers = history is None and (RULE_KEY in given or "differentiable" in given)
    if not isinstance(given, dict) or is_anothers:
        return
    if history is not None and (owner := history.owner()):
        copy = given | {"params": list(history)}
        owner.param_groups[:] = [copy if each is given else each for each in owner.param_groups]
    group["params"] = params = _Params(group["params"])
    params.group_id, params.owner, params.running = id(given), weakref.ref(optimizer), running
    params.written, params.filled = (
        {key: value for key, value in each.items() if key not in _PARAMETERS} for each in (written, group)
    )
    given.clear()
    given.update(group)
    optimizer.param_groups[-1] = given
