"""Gives a state dict its saved form, and brings a saved one into a live optimizer's formats."""

import contextlib
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ravine._distributed import sharding
from ravine._optimizer import added, hooks, migrations, validation
from ravine._optimizer.added import FORMAT_VERSION, RULE_KEY, VERSION_KEY
from ravine._optimizer.options import whole
from ravine._optimizer.peers.importing import Foreign
from ravine._optimizer.rule import Rule
from ravine._optimizer.settings import Group, parsed, tensors_in
from ravine._runtime.counts import checked, most_steps
from ravine._runtime.layout import Layout
from ravine._runtime.saved_form import StateDict, others, packed
from ravine._runtime.store import Store

_KEPT = ("state_format", "backend", "offload")  # as the live optimizer has them


class Checkpoint(NamedTuple):
    """One that has been checked against an optimizer. It holds no state of its own."""

    live_groups: list[Group]
    groups: list[Group]  # with the options to go on with
    keeps_format: list[bool]  # for each group
    steps: int
    state_of: Callable[[Tensor], StateDict]  # in ravine's keys, and in any format


def saved(state: Any) -> Any:
    """A wrapper may keep anything among the states."""
    is_ours = isinstance(state, dict) and "step" in state
    return packed(state) | {"step": int(state["step"])} if is_ours else state


def to_saved_form(optimizer: Any, result: dict[str, Any]) -> None:
    """Counts and options become plain numbers, also where a step keeps them in tensors."""
    rule, result["state"] = optimizer._rule, {key: saved(state) for key, state in result["state"].items()}
    usual = most_steps(result["state"].values())
    steps = {added.STEPS: int(optimizer._stepper.clock.steps) or usual}
    groups, before = map(rule.plain, result["param_groups"]), {**rule.added, added.STEPS: usual}
    result["param_groups"] = [added.packed(group | steps, before) for group in groups]
    for hook in hooks.on_save:
        hook(optimizer, result)


def _refill_tensors(old_groups: Sequence[Group], groups: Sequence[Group], names: Iterable[str]) -> None:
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
        for name in (name for name in names if tensors_in(old_group[name])):
            group[name] = refilled(old_group[name], group[name])


def _warn_of_overrides(rule: Rule, checkpoint: Checkpoint, stated: Collection[str]) -> None:
    """A schedule moves the lr and perhaps the momentum, so of those only the lr's start is compared."""
    changes = {}
    for live, group in zip(checkpoint.live_groups, checkpoint.groups, strict=True):
        live = rule.settings().read(rule.plain(live)).values
        starts = [float(group[key]) for key in ("lr", "initial_lr", "decay_base_lr") if key in group]
        for name in (name for name in group if name in stated and live[name] != group[name]):
            is_scheduled = "max_momentum" in group and name in ("betas", "momentum")
            if name == "lr":
                rates = (live["lr"], live["decay_base_lr"])
                is_scheduled = any(math.isclose(a, b, rel_tol=1e-6) for a in rates for b in starts)
            if not is_scheduled:
                changes[name] = f"{name}={group[name]!r} in place of {live[name]!r}"
    if changes:
        warnings.warn(
            f"The checkpoint overrides what this optimizer was given: it has {', '.join(changes.values())}. "
            "To change an option in the middle of a run, set it in optimizer.param_groups after loading.",
            stacklevel=2,
        )


def _check_rule(name: str, saved_groups: list[Group]) -> None:
    for group in saved_groups:
        if (rule := group.get(RULE_KEY)) != name:
            raise ValueError(
                f"This checkpoint was saved by {rule}, and cannot be loaded into {name}. "
                f"Resume with {rule}, or load only the model's weights."
            )
        if (version := group.get(VERSION_KEY)) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"This checkpoint has format {version!r}, and this ravine reads formats up to "
                f"{FORMAT_VERSION}. Upgrade ravine."
            )


def read(optimizer: Any, saved: Mapping[str, Any]) -> Checkpoint:
    """Refuses whatever the optimizer cannot continue from, and changes nothing."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            f"An optimizer's state dict has the keys 'state' and 'param_groups', not {list(saved)[:8]}. "
            "Pass the entry that optimizer.state_dict() made."
        )
    rule: Rule = optimizer._rule
    saved_groups, live_groups, foreign = saved["param_groups"], optimizer.param_groups, None
    if any(RULE_KEY in group for group in saved_groups):
        _check_rule(rule.name, saved_groups)
        live_groups = migrations.groups_as_saved(live_groups, saved_groups, optimizer._routing)
    else:
        foreign = Foreign(rule, optimizer, saved)
    validation.check_parameters(saved, live_groups)
    if foreign:
        saved_groups = [group | {RULE_KEY: rule.name} for group in foreign.groups()]
    groups, places, steps = [], {}, 0
    for packed_group, live in zip(saved_groups, live_groups, strict=True):
        saved_group = added.unpacked(packed_group, {**rule.added, added.STEPS: 0})
        steps = max(steps, whole(0)(added.STEPS, saved_group.pop(added.STEPS)))
        kept = {name: live[name] for name in rule.parsers if name not in saved_group or name in _KEPT}
        groups.append(group := parsed({**saved_group, **kept, VERSION_KEY: FORMAT_VERSION}, rule.parsers))
        if rule.check:
            rule.check(group)
        traits = rule.traits(group)
        for key, param in zip(saved_group["params"], live["params"], strict=True):
            if saved["state"].get(key):
                places[param] = key, saved_group, group, Layout(rule.chain, traits, param)

    def state_of(param: Tensor) -> StateDict:
        if param not in places:
            return {}
        key, saved_group, group, layout = places[param]
        if foreign:
            state = foreign.state(key, param, group)
            return {name: state[name] for name in state if name not in others(state, layout)}
        state, version = packed(saved["state"][key]), saved_group[VERSION_KEY]
        if saved_group["state_format"] != group["state_format"]:
            is_sharded = sharding.any_sharded(state.values())
            like = param if is_sharded else torch.empty(param.shape, dtype=param.dtype, device="meta")
            layout = rule.layout(like, group | {"state_format": saved_group["state_format"]})
        return migrations.with_saved_dtypes(state, layout, version)

    most, has_nan = 0, False
    for param, (_, saved_group, group, layout) in places.items():
        if state := state_of(param):
            is_same = (saved_format := saved_group.get("state_format")) == group["state_format"]
            validation.check_keys(state, layout, None if is_same else saved_format)
            has_nan |= validation.check_values(state, layout)
            most = max(most, checked(state.get("step", 0)))
    if has_nan:
        warnings.warn(
            "The checkpoint's state holds NaN, so the weights that it belongs to will not recover. Resume "
            "from an earlier checkpoint.",
            RuntimeWarning,
            stacklevel=2,
        )
    keeps = [a.get("state_format") == b["state_format"] for a, b in zip(saved_groups, groups, strict=True)]
    return Checkpoint(live_groups, groups, keeps, steps or most, state_of)


def load(optimizer: Any, saved: Any, torchs_loader: Callable[[dict[str, Any]], None]) -> None:
    """torch's loader would cast all state to the weights' dtype. So the last pre-hook takes the state out,
    and the first post-hook installs it, once the old state has been freed. Users' hooks see it both times."""
    rule, stepper = optimizer._rule, optimizer._stepper
    found, options = list[Checkpoint](), rule.parsers.keys() - rule.running.keys()

    def take_state_out(_: object, saved: Any) -> dict[str, Any]:
        for hook in hooks.on_load:
            saved = hook(optimizer, saved)
        found.append(checkpoint := saved if isinstance(saved, Checkpoint) else read(optimizer, saved))
        with contextlib.suppress(ValueError):  # A bad value in a live group is about to be replaced.
            _warn_of_overrides(rule, checkpoint, optimizer._stated & options - {"decay_base_lr"})
        optimizer.param_groups = checkpoint.live_groups
        return {"state": {}, "param_groups": checkpoint.groups}

    def install(_: object) -> None:
        (checkpoint,), store = found, Store(optimizer.state, stepper.clock)
        for group, keeps_format in zip(optimizer.param_groups, checkpoint.keeps_format, strict=True):
            traits = rule.traits(group)
            for param in group["params"]:
                if state := checkpoint.state_of(param):
                    store.restore(param, state, Layout(rule.chain, traits, param), keeps_format)
        if checkpoint.steps:  # Loading a fresh optimizer's state is a reset, after which the noise goes on.
            stepper.clock.steps = checkpoint.steps
        _refill_tensors(checkpoint.live_groups, optimizer.param_groups, options)
        if stepper.capturable and stepper.capturable.used_by_graphs:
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
