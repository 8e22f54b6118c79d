"""Writes an optimizer's state as its reference would have."""

import copy
from typing import Any

import torch
from torch import Tensor

from ravine._engine import sharding
from ravine._engine.state import StateDict
from ravine._optimizer.described import DescribedOptimizer
from ravine._optimizer.options import one_of, optional
from ravine._optimizer.peers.decay import write_decay
from ravine._optimizer.peers.reference import Reference
from ravine._optimizer.peers.table import PEERS, TARGETS
from ravine._optimizer.settings import COMMON_OPTIONS, Group, GroupSettings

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


def _groups(optimizer: DescribedOptimizer, peer: Reference, scaling: str | None) -> list[tuple[Group, Group]]:
    """Each group's options with the peer's kind of decay, and the group to save."""
    parsers, result, first = optimizer._parsers(), [], None
    for live, packed in zip(optimizer.param_groups, optimizer.state_dict()["param_groups"], strict=True):
        live = optimizer._plain(live)
        values = GroupSettings(parsers, optimizer._switches).read(live).values
        group = live | values
        group |= write_decay(peer, group, optimizer.defaults, scaling)
        first = first or group
        states = (optimizer.state.get(param, {}) for param in live["params"])
        started = [{**own, "step": int(own["step"])} for own in states if own.get("step")]
        changes = peer.write_options(group, started)
        _check_options(peer, {name: group[name] for name in values}, first)
        tags = {key: group[key] for key in group if key not in values and key not in optimizer.defaults}
        saved = {name: group.get(name) for name in peer.keys("options", "optional")} | dict(peer.inert)
        result.append((group, copy.deepcopy(saved | tags | changes | {"params": packed["params"]})))
    return result


def _whole(value: Any) -> Any:
    return value.full_tensor() if sharding.is_sharded(value) else value


def _state(optimizer: DescribedOptimizer, peer: Reference, param: Tensor, group: Group) -> StateDict:
    if not optimizer.state.get(param, {}).get("step"):
        return peer.fresh_state(param, group)
    own, weight = optimizer._decoded_state(param), param.detach()
    if not peer.is_shardable:
        own, weight = {name: _whole(value) for name, value in own.items()}, _whole(weight)
    if not peer.is_wide:
        own |= {name: own[name].to(param.dtype) for name in peer.keys("state") if name in own}
    own = peer.write_state(own, weight, group)
    counts = {"int": {"step": own["step"]}, "tensor": {"step": torch.tensor(float(own["step"]))}}
    kept = {name: own[name] for name in peer.keys("state", "marks") if name in own}
    return counts.get(peer.step or "", {}) | kept


def _export_to(optimizer: DescribedOptimizer, peer: Reference, scaling: str | None) -> dict[str, Any]:
    pairs = _groups(optimizer, peer, scaling)
    states = [
        {
            key: own
            for key, param in zip(saved["params"], group["params"], strict=True)
            if (own := _state(optimizer, peer, param, group))
        }
        for group, saved in pairs
    ]
    groups = [saved for _, saved in pairs]
    if divergence := peer.divergence(groups, [list(own.values()) for own in states]):
        raise ValueError(divergence)
    return {"state": {key: own for part in states for key, own in part.items()}, "param_groups": groups}


@torch.no_grad()
def export(optimizer: DescribedOptimizer, decay_scaling: str | None, to: str | None) -> dict[str, Any]:
    scaling = optional(COMMON_OPTIONS["decay_scaling"])("decay_scaling", decay_scaling)
    if to is None:
        peers = [peer for peer in PEERS if peer.is_exported and peer.keys("rules")[:1] == [optimizer._name]]
    else:
        peers = [
            peer for peer in TARGETS[one_of(*TARGETS)("to", to)] if optimizer._name in peer.keys("rules")
        ]
    refusals = []
    for peer in peers:
        try:
            return _export_to(optimizer, peer, scaling)
        except ValueError as reason:
            refusals.append(f"{peer.name} could not continue from this state: {reason}")
    lacking = (
        f"ravine exports no {optimizer._name} to {to}."
        if to
        else f"ravine exports its {optimizer._name} to no other package. Save state_dict() instead."
    )
    raise ValueError("\n".join(refusals) or lacking)
