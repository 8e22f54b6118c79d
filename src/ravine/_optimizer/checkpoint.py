"""Gives a state dict its saved form, and brings a saved one into a live optimizer's formats."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ravine._engine import named, state
from ravine._engine.callers import frames_in
from ravine._engine.counts import Clock, checked
from ravine._engine.state import StateDict
from ravine._optimizer import added, migrations, regrouping, validation
from ravine._optimizer.described import DescribedOptimizer
from ravine._optimizer.options import whole
from ravine._optimizer.peers.importing import Foreign
from ravine._optimizer.settings import Group, parsed, tensors_in
from ravine._torch import tree_map

# Both are group keys, since distributed checkpoint drops every other top-level entry.
RULE_KEY, VERSION_KEY = "ravine_rule", "ravine_format"
FORMAT_VERSION = 3
_KEPT_FROM_LIVE = ("state_format", "backend", "offload")


class Restored(NamedTuple):
    live_groups: list[Group]
    groups: list[Group]
    states: dict[Tensor, StateDict]
    steps: int


def most_steps(states: Iterable[Mapping[str, Any]]) -> int:
    return max((checked(own.get("step", 0)) for own in states if isinstance(own, Mapping)), default=0)


def in_saved_form(optimizer: Any, saved: dict[str, Any]) -> None:
    """Counts and options become plain numbers, also where a step keeps them in tensors."""
    is_distributed = any(frames_in("torch.distributed.checkpoint.state_dict"))
    owners = {
        key: (param, live)
        for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True)
        for key, param in zip(group["params"], live["params"], strict=True)
    }
    for key, own in saved["state"].items():
        if isinstance(own, dict) and "step" in own:
            if is_distributed and any(str(name).endswith("_codes") for name in own):
                layout = optimizer._layout(*owners[key])
                if not state.is_ready(own, layout):  # It may still have the codes of an earlier format.
                    own = state.rebuilt(own, layout, Clock()) | state.others(own, layout)
                own = state.in_floats_unless_by_rows(own, layout)
                if owners[key][1]["state_format"] == "4bit":
                    own = migrations.in_4_bit_shapes(own, layout)
            saved["state"][key] = named.stored(own) | {"step": int(own["step"])}
    usual = most_steps(saved["state"].values())
    steps = {added.STEPS: int(optimizer._clock.steps) or usual}
    saved["param_groups"] = [
        added.packed(optimizer._plain(group) | steps, {**optimizer._added, added.STEPS: usual})
        for group in saved["param_groups"]
    ]


def refill_tensors(old_groups: Sequence[Group], groups: Sequence[Group], names: Iterable[str]) -> None:
    """An option that its owner gave as a tensor stays that tensor, with the loaded value."""
    filled: dict[Tensor, float] = {}

    def refilled(old: Any, new: Any) -> Any:
        if isinstance(old, tuple | list) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(refilled, old, new))
        if not (isinstance(old, Tensor) and type(new) is float and old.is_floating_point()):
            return new
        # Groups that shared a tensor may now differ.
        tensor = old if filled.setdefault(old, new) == new else old.clone()
        tensor.detach().fill_(new)
        return tensor

    for old_group, group in zip(old_groups, groups, strict=True):
        group.update(
            {name: refilled(old_group[name], group[name]) for name in names if tensors_in(old_group[name])}
        )


def _check_rule(optimizer: DescribedOptimizer, saved_groups: list[Group]) -> None:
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


def _copied(value: Any, device: torch.device) -> Any:
    return tree_map(
        lambda x: x.detach().to(device, copy=True) if isinstance(x, Tensor) else deepcopy(x), value
    )


def restore(optimizer: DescribedOptimizer, saved: Mapping[str, Any]) -> Restored:
    """Changes nothing, and shares no memory with `saved`."""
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
    live_groups = optimizer.param_groups if foreign else regrouping.as_saved(optimizer, saved)
    validation.check_parameters(saved, live_groups)
    if foreign:
        saved_groups = [group | {RULE_KEY: optimizer._name} for group in foreign.groups()]
    groups, states, steps, has_nan = [], {}, 0, False
    for packed, live in zip(saved_groups, live_groups, strict=True):
        saved_group = added.unpacked(packed, {**optimizer._added, added.STEPS: 0})
        steps = max(steps, whole(0)(added.STEPS, saved_group.pop(added.STEPS)))
        lacking = {name: live[name] for name in optimizer._parsers() if name not in saved_group}
        kept = {name: live[name] for name in _KEPT_FROM_LIVE}
        group = parsed({**saved_group, **lacking, **kept, VERSION_KEY: FORMAT_VERSION}, optimizer._parsers())
        optimizer._check_group(group)
        groups.append(group)
        saved_format = saved_group.get("state_format")
        for key, param in zip(saved_group["params"], live["params"], strict=True):
            if own := foreign.state(key, param, group) if foreign else saved["state"].get(key):
                own, layout = named.stored(own), optimizer._layout(param, group)
                if not foreign and any(str(name).endswith("_codes") for name in own):
                    as_saved = optimizer._layout(param, group | {"state_format": saved_format})
                    own = migrations.with_saved_dtypes(own, as_saved, saved_group[VERSION_KEY])
                if (
                    layout.sharding
                    and not layout.possible_block
                    and any(str(name).endswith("_codes") for name in own)
                ):
                    whole_param = torch.empty(param.shape, dtype=param.dtype)  # Its blocks cross rows.
                    own = state.in_floats_unless_by_rows(own, optimizer._layout(whole_param, group))
                validation.check_keys(
                    own, layout, None if saved_format == group["state_format"] else saved_format
                )
                has_nan |= validation.check_values(own, layout)
                others = {} if foreign else _copied(state.others(own, layout), layout.device)
                states[param] = (
                    state.rebuilt(own, layout, keeps_codes=saved_format == group["state_format"]) | others
                )
                named.add_names(states[param], layout, optimizer._clock)
    if has_nan:
        warnings.warn(
            "The checkpoint's state holds NaN, so the weights that it belongs to will not recover. Resume "
            "from an earlier checkpoint.",
            RuntimeWarning,
            stacklevel=2,
        )
    return Restored(live_groups, groups, states, steps or most_steps(states.values()))


def load(
    optimizer: DescribedOptimizer, saved: dict[str, Any], torchs_loader: Callable[[dict[str, Any]], None]
) -> None:
    """torch's loader would cast all state to the weights' dtype. The last pre-hook takes the state out and
    the first post-hook installs it, so that users' hooks see what they expect."""
    restored: list[Restored] = []

    def take_state_out(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        restored.append(restore(optimizer, saved))
        optimizer.param_groups = restored[0].live_groups
        return {"state": {}, "param_groups": restored[0].groups}

    def install(_: object) -> None:
        optimizer.state.update(restored[0].states)
        if restored[0].steps:  # Loading a fresh optimizer's state is a reset, after which the noise goes on.
            optimizer._clock.steps = restored[0].steps
        names = optimizer._parsers().keys() - optimizer._running.keys()
        refill_tensors(restored[0].live_groups, optimizer.param_groups, names)
        if optimizer._capturable and optimizer._capturable.used_by_graphs:
            warnings.warn(
                "A CUDA graph that was captured before load_state_dict() still uses the old state. Take "
                "an ordinary step, and capture it again.",
                RuntimeWarning,
                stacklevel=2,
            )

    with (
        optimizer.register_load_state_dict_pre_hook(take_state_out),
        optimizer.register_load_state_dict_post_hook(install, prepend=True),
    ):
        torchs_loader(saved)
