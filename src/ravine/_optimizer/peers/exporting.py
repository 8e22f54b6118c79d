"""Writes an optimizer's state as its reference would have."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ravine._distributed import sharding
from ravine._optimizer.options import one_of, optional
from ravine._optimizer.peers.decay import write_decay
from ravine._optimizer.reference import PEERS, TARGETS, Reference
from ravine._optimizer.rule import Rule
from ravine._optimizer.settings import COMMON_OPTIONS, Group
from ravine._runtime.saved_form import StateDict

# These say how values are stored or are converted elsewhere, so a reference need not have them.
_NOT_MATHS = ("state_format", "weight_rounding", "backend", "offload", "decay_scaling", "decay_base_lr")


def _check_options(peer: Reference, options: Group, first: Group) -> None:
    """An option that the peer lacks must be off, or have the value that the peer always uses."""
    for name, value in options.items():
        if name in peer.keys("shared") and value != first[name]:
            raise ValueError(f"it has one {name} for all groups. Give them the same.")
        if name not in (*peer.keys("options", "optional", "unsaved"), *_NOT_MATHS):
            needed = peer.implied.get(name, False if isinstance(value, bool) else None)
            if (value or None) != (needed or None):
                raise ValueError(
                    f"it has no {name}={value!r}. To go on without, set {name} to {needed!r} in each group "
                    "first."
                )


def exported_groups(rule: Rule, optimizer: Optimizer, peer: Reference, scaling: str | None) -> list[Group]:
    result, first = [], None
    for packed, live in zip(optimizer.state_dict()["param_groups"], optimizer.param_groups, strict=True):
        values = rule.settings().read(live := rule.plain(live)).values
        group = live | values
        group |= write_decay(peer, group, optimizer.defaults, scaling)
        first = first or group
        states = (optimizer.state.get(param, {}) for param in live["params"])
        started = [{**state, "step": int(state["step"])} for state in states if state.get("step")]
        changes = peer.write_options(group, started)
        _check_options(peer, {name: group[name] for name in values}, first)
        tags = {key: group[key] for key in group if key not in values and key not in optimizer.defaults}
        saved = {name: group.get(name) for name in peer.keys("options", "optional")} | dict(peer.inert)
        result.append(copy.deepcopy(tags | saved | changes | {"params": packed["params"]}))
    return result


def _whole(value: Any) -> Any:
    return value.full_tensor() if sharding.is_sharded(value) else value


@torch.no_grad()
def exported_state(rule: Rule, peer: Reference, state: StateDict, param: Tensor, group: Group) -> StateDict:
    state, weight = rule.decoded(state, param, group), param.detach()
    if not peer.is_shardable:
        state, weight = {name: _whole(value) for name, value in state.items()}, _whole(weight)
    if not peer.is_wide:
        state |= {name: state[name].to(param.dtype) for name in peer.keys("state") if name in state}
    state = peer.write_state(state, weight, group)
    counts = {"int": {"step": state["step"]}, "tensor": {"step": torch.tensor(float(state["step"]))}}
    kept = {name: state[name] for name in peer.keys("state", "marks") if name in state}
    return counts.get(peer.step or "", {}) | kept


def _export_to(rule: Rule, optimizer: Optimizer, peer: Reference, scaling: str | None) -> dict[str, Any]:
    groups, states = exported_groups(rule, optimizer, peer, scaling), dict[Any, StateDict]()
    for live, saved in zip(map(rule.plain, optimizer.param_groups), groups, strict=True):
        for key, param in zip(saved["params"], live["params"], strict=True):
            if (state := optimizer.state.get(param, {})).get("step"):
                states[key] = exported_state(rule, peer, state, param, live)
            elif fresh := peer.fresh_state(param, live):
                states[key] = fresh
    states = {key: state for key, state in states.items() if state}
    by_group = [[states[key] for key in group["params"] if key in states] for group in groups]
    if divergence := peer.divergence(groups, by_group):
        raise ValueError(divergence)
    return {"state": states, "param_groups": groups}


def export_peers(rule: Rule, to: str | None) -> list[Reference]:
    if to is None:
        peers = [peer for peer in PEERS if peer.is_exported and peer.keys("rules")[:1] == [rule.name]]
        lacking = f"ravine exports its {rule.name} to no other package. Save state_dict() instead."
    else:
        package = one_of(*TARGETS)("to", to)
        peers = [x for x in PEERS if x.path.startswith(f"{package}.") and rule.name in x.keys("rules")]
        lacking = f"ravine exports no {rule.name} to {package}."
    if not peers:
        raise ValueError(lacking)
    return peers


def export(rule: Rule, optimizer: Optimizer, decay_scaling: str | None, to: str | None) -> dict[str, Any]:
    scaling, refusals = optional(COMMON_OPTIONS["decay_scaling"])("decay_scaling", decay_scaling), []
    for peer in export_peers(rule, to):
        try:
            return _export_to(rule, optimizer, peer, scaling)
        except ValueError as reason:
            refusals.append(f"{peer.name} could not continue from this state: {reason}")
    raise ValueError("\n".join(refusals))
