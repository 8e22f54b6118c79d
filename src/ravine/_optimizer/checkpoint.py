"""Checks a saved state dict against a live optimizer, and brings it into that one's formats."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ravine._engine import state
from ravine._engine.state import StateDict
from ravine._optimizer.peers.importing import Foreign
from ravine._optimizer.settings import Group, parsed, tensors_in

if TYPE_CHECKING:
    from ravine._optimizer.base import RuleOptimizer

# Both are group keys, since distributed checkpoint drops every other top-level entry.
RULE_KEY, VERSION_KEY = "ravine_rule", "ravine_format"
FORMAT_VERSION = 1
_KEPT_FROM_LIVE = ("state_format", "backend")


def in_saved_form(optimizer: Any, saved: dict[str, Any]) -> None:
    """Counts and options become plain numbers, also where a step keeps them in tensors."""
    for key, own in saved["state"].items():
        if "step" in own:
            saved["state"][key] = {**own, "step": int(own["step"])}
    saved["param_groups"] = [optimizer._plain(group) for group in saved["param_groups"]]


def refill_tensors(old_groups: Sequence[Group], groups: Sequence[Group], names: Iterable[str]) -> None:
    """An option that its owner gave as a tensor stays that tensor, with the loaded value."""
    filled: dict[Tensor, float] = {}

    def refilled(old: Any, new: Any) -> Any:
        if isinstance(old, tuple | list) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(refilled, old, new))
        if not (isinstance(old, Tensor) and type(new) is float and old.is_floating_point()):
            return new
        tensor = (
            old if filled.setdefault(old, new) == new else old.clone()
        )  # Groups shared it, and now differ.
        tensor.detach().fill_(new)
        return tensor

    for old_group, group in zip(old_groups, groups, strict=True):
        group.update(
            {name: refilled(old_group[name], group[name]) for name in names if tensors_in(old_group[name])}
        )


def _check_rule(optimizer: RuleOptimizer, saved_groups: list[Group]) -> None:
    for group in saved_groups:
        if (rule := group.get(RULE_KEY)) != optimizer._name:
            raise ValueError(
                f"This checkpoint was saved by {rule}, and cannot be loaded into {optimizer._name}. "
                f"Resume with {rule}, or load only the model's weights."
            )
        if (version := group.get(VERSION_KEY)) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"This checkpoint has format {version!r}, and this ravine reads formats up to "
                f"{FORMAT_VERSION}. Upgrade ravine."
            )


def _check_sizes(optimizer: RuleOptimizer, saved_groups: list[Group]) -> None:
    saved, live = (
        [len(group["params"]) for group in groups] for groups in (saved_groups, optimizer.param_groups)
    )
    if saved != live:
        raise ValueError(
            f"The checkpoint's groups hold {saved} parameters, but this optimizer's hold {live}. "
            "Build the optimizer with the same groups as the run that saved it."
        )


def restore(
    optimizer: RuleOptimizer, saved: Mapping[str, Any]
) -> tuple[list[Group], dict[Tensor, StateDict]]:
    """The groups and the state to install. Changes nothing, and shares no memory with `saved`."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            f"An optimizer's state dict has the keys 'state' and 'param_groups', not {list(saved)[:8]}. "
            "Pass the entry that optimizer.state_dict() made."
        )
    saved_groups, foreign = saved["param_groups"], None
    if any(RULE_KEY in group for group in saved_groups):
        _check_rule(optimizer, saved_groups)
    else:
        foreign = Foreign(optimizer, saved)
    _check_sizes(optimizer, saved_groups)
    if foreign:
        saved_groups = [group | {RULE_KEY: optimizer._name} for group in foreign.groups()]
    groups, states = [], {}
    for saved_group, live in zip(saved_groups, optimizer.param_groups, strict=True):
        lacking = {name: live[name] for name in optimizer._parsers() if name not in saved_group}
        kept = {name: live[name] for name in _KEPT_FROM_LIVE}
        group = parsed({**saved_group, **lacking, **kept, VERSION_KEY: FORMAT_VERSION}, optimizer._parsers())
        optimizer._check_group(group)
        groups.append(group)
        for key, param in zip(saved_group["params"], live["params"], strict=True):
            if saved_state := foreign.state(key, param, group) if foreign else saved["state"].get(key):
                layout = optimizer._layout(param, group)
                if (saved_format := saved_group.get("state_format")) not in (None, group["state_format"]):
                    state.check_not_a_template(saved_state, layout, saved_format)
                if (absent := state.missing(saved_state, layout)) and saved_state.get("step"):
                    raise ValueError(
                        f"The checkpoint has {list(saved_state)} for a parameter of shape {layout.shape}, "
                        f"which needs {absent} too. Use the checkpoint of this model, as it was saved."
                    )
                states[param] = state.rebuilt(saved_state, layout)
    return groups, states
