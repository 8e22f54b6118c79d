"""Converts one optimizer's state dict, a parameter at a time."""

import contextlib
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ravine._compat.pytorch.fixed_keys import fixed_group, fixed_state, with_residuals
from ravine._config.choices import choose
from ravine._config.names import NATIVE
from ravine._config.recipes import FUSED
from ravine._convert.shapes import StandIns
from ravine._optimizer import checkpoint
from ravine._optimizer.added import RULE_KEY
from ravine._optimizer.checkpoint import Checkpoint
from ravine._optimizer.peers.exporting import export_peers, exported_groups, exported_state
from ravine._optimizer.peers.recognition import flattened, recognise
from ravine._optimizer.registry import NAMED, fold
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import others
from ravine._runtime.store import in_current_formats

_PACKAGES = {"torch": "auto", "bitsandbytes": "8bit", "bitsandbytes8bit": "8bit", "bitsandbytes32bit": "fp32"}


def _class_that_continues(saved: Mapping[str, Any]) -> Any:
    groups, states = saved["param_groups"], [flattened(state) for state in saved["state"].values() if state]
    classes = {cls._rule.name: cls for cls, _ in NAMED.values()}
    if (name := groups[0].get(RULE_KEY)) in classes:
        return classes[name]
    for name in ("AdamW", *classes):
        with contextlib.suppress(ValueError):
            recognise(name, groups, states, ())
            return classes[name]
    return classes["AdamW"]  # whose refusal says what this is


def _read(build: Callable[[Any], Any], saved: Mapping[str, Any], params: Any) -> tuple[Any, Checkpoint]:
    return (optimizer := build(params)), checkpoint.read(optimizer, with_residuals(optimizer, saved))


def _groups(build: Callable[[Any], Any], saved: Mapping[str, Any], stand_ins: StandIns) -> list[Group]:
    def stand_in(group: Group, key: Any, name: Any) -> Tensor:
        def refusal(param: Tensor) -> ValueError | None:
            try:
                with warnings.catch_warnings(action="ignore"):
                    _read(
                        build, {"state": {key: state}, "param_groups": [group | {"params": [key]}]}, [param]
                    )
            except ValueError as error:
                return error
            return None

        state = saved["state"].get(key, {})
        return stand_ins.find(name, flattened(state), group.get("state_format"), refusal)

    return [
        {
            "params": list(
                map(partial(stand_in, group), group["params"], group.get("param_names", group["params"]))
            )
        }
        for group in saved["param_groups"]
    ]


def converted(
    saved: Any, to: str, stand_ins: StandIns, is_distributed: bool, keep: Callable[[Any], Any]
) -> Any:
    """`keep` gets each parameter's new state, to move it out of memory."""
    if state_format := _PACKAGES.get(fold(to)):
        build = partial(cls := _class_that_continues(saved), state_format=state_format)
        peer = export_peers(cls._rule, re.sub(r"\d+bit", "", fold(to)))[0]
    elif (choice := choose(to, NATIVE, {})).recipe.rule is FUSED.rule:
        raise ValueError("A fused optimizer loads its class's checkpoints as they are. Name another.")
    else:
        build, peer = partial(choice.recipe.rule, **choice.options), None
    optimizer, found = _read(build, saved, _groups(build, saved, stand_ins))
    rule, states = optimizer._rule, {}
    for live, group in zip(optimizer.param_groups, found.groups, strict=True):
        live.update(group | {"params": live["params"]})
    optimizer._stepper.aliases.start(optimizer.param_groups)
    try:
        groups = peer and exported_groups(rule, optimizer, peer, None)
    except ValueError as reason:
        raise ValueError(f"{to} could not continue from this state: {reason}") from None
    for old, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for key, param in zip(old["params"], group["params"], strict=True):
            if state := found.state_of(param):
                layout = rule.layout(param, group)
                optimizer.state[param] = step = {"step": int(state.get("step", 0))}
                if peer:
                    states[key] = keep(exported_state(rule, peer, state | step, param, group))
                else:
                    state = in_current_formats(state, param, layout) | others(state, layout) | step
                    states[key] = keep(fixed_state(state, param, group, layout) if is_distributed else state)
    if not groups:
        optimizer._stepper.clock.steps = found.steps
        pairs = zip(optimizer.state_dict()["param_groups"], optimizer.param_groups, strict=True)
        groups = [fixed_group(group, live, optimizer) if is_distributed else group for group, live in pairs]
    keys = ({"params": old["params"]} for old in saved["param_groups"])
    return {"state": states, "param_groups": list(map(operator.or_, groups, keys))}
