"""Tells from a checkpoint's keys who saved it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ravine._optimizer.reference import FEATURES, NESTING_KEYS, PEERS, Reference
from ravine._optimizer.settings import IMPLEMENTATION_OPTIONS, Group
from ravine._runtime.saved_form import StateDict

# What schedulers add to groups.
_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "lr_scale"}


def flattened(saved: Mapping[str, Any]) -> StateDict:
    """One parameter's saved state, without nesting and without SGD's None."""
    merged = {
        **saved,
        **{key: value for outer in NESTING_KEYS for key, value in saved.get(outer, {}).items()},
    }
    return {key: value for key, value in merged.items() if key not in NESTING_KEYS and value is not None}


def _is_label(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(v, str) for v in value))


def _unexplained(peer: Reference, group_keys: set[str], state_keys: set[str]) -> list[str]:
    known = {*peer.keys("options", "optional", "off"), *peer.inert, "step" if peer.step == "group" else ""}
    return sorted((group_keys - known) | (state_keys - {*peer.keys("state", "marks"), "step"}))


def recognise(
    rule: str, groups: Sequence[Group], states: Sequence[StateDict], tags: Collection[str]
) -> Reference:
    """The peer that saved this, if `rule` can continue it. `tags` are the user's own tags on groups.

    Any other key that is not the peer's may be an option of some relative of it, and so is refused.
    """
    group_keys = {key for group in groups for key, value in group.items() if not _is_label(value)}
    group_keys -= {"params", *tags, *_SCHEDULERS, *IMPLEMENTATION_OPTIONS}
    state_keys = {key for state in states for key in state}
    candidates = [
        peer
        for peer in PEERS
        if all(group.keys() >= set(peer.keys("options")) for group in groups)
        and all(state.keys() >= set(peer.keys("marks")) for state in states)
        and peer.matches(groups)
    ]

    def distance(peer: Reference) -> tuple[int, bool, int]:
        is_other_rule = rule not in peer.keys("rules")
        return len(_unexplained(peer, group_keys, state_keys)), is_other_rule, -len(peer.keys("options"))

    # A rule that we lack is listed with just the keys that mark it.
    lacking = [peer for peer in candidates if not peer.rules and not peer.state]
    peer = min(candidates, key=distance, default=None)
    extra = _unexplained(peer, group_keys, state_keys) if peer else []
    if extra and (marked := [p for p in lacking if states or not p.marks]):
        peer, extra = marked[0], []
    features = [FEATURES[key] for key in extra if key in FEATURES]

    if peer and rule in peer.keys("rules") and not extra:
        return peer
    if peer and features:
        raise ValueError(
            f"This checkpoint has the layout of {peer.name} with {features[0]}. ravine's {rule} cannot "
            "continue that. Resume with the optimizer that saved it, or load only the model's weights."
        )
    if peer and rule in peer.keys("rules"):
        raise ValueError(
            f"This checkpoint resembles one of {peer.name}, but also has {extra}, which ravine's {rule} "
            "cannot honour. If these are your own tags on the groups, put them on this optimizer's groups "
            "too; otherwise load only the model's weights."
        )
    saver = f"an optimizer that ravine does not know (its keys: {sorted(group_keys | state_keys)[:16]})"
    remedy = "Load"
    if peer and not extra:
        saver = peer.name
        remedy = f"Resume with ravine's {peer.keys('rules')[0]}, or load" if peer.rules else remedy
    raise ValueError(
        f"This checkpoint was saved by {saver}, and cannot be loaded into ravine's {rule}. "
        f"{remedy} only the model's weights."
    )
