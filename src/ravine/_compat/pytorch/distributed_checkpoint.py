"""`torch.distributed.checkpoint.state_dict` calls an optimizer's ordinary methods, for other purposes."""

import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ravine._compat.callers import caller, frames_in
from ravine._compat.patching import wrapping
from ravine._compat.pytorch.fixed_keys import fixed_group, fixed_state, with_residuals
from ravine._distributed import sharding
from ravine._optimizer import checkpoint
from ravine._optimizer.added import RULE_KEY
from ravine._optimizer.checkpoint import Checkpoint
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.settings import params_of
from ravine._torch import tree_map, tree_map_only

_MODULE = "torch.distributed.checkpoint.state_dict"
# Full state dicts that torch cannot copy into an optimizer's own, between its two calls.
_pending: weakref.WeakKeyDictionary[Optimizer, Checkpoint] = weakref.WeakKeyDictionary()


def is_creating_state() -> bool:
    """It does that by a step on zero gradients."""
    return caller(_MODULE, "_init_optim_state") is not None


def _loader() -> FrameType | None:
    return caller(_MODULE, "_load_optim_state_dict")


def when_saving(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if not any(frames_in(_MODULE)):
        return
    for index, (group, live) in enumerate(zip(saved["param_groups"], optimizer.param_groups, strict=True)):
        saved["param_groups"][index] = fixed_group(group, live, optimizer)
        for key, param in zip(group["params"], live["params"], strict=True):
            if "step" in (state := saved["state"].get(key, {})):
                saved["state"][key] = fixed_state(state, param, live, optimizer._layout(param))
    _name_the_converter()
    if (loader := _loader()) and not loader.f_locals["info"].fsdp_modules:
        _before_a_full_load(optimizer, saved, loader)


def when_loading(optimizer: Optimizer, saved: Any) -> Any:
    loader, pending = _loader(), _pending.pop(optimizer, None)
    if loader and pending:
        return pending
    return with_residuals(optimizer, _with_codes(saved, loader.f_locals["state_dict"]) if loader else saved)


def _with_codes(saved: Any, given: Mapping[str, Any] | None) -> Any:
    """Of a flattened state dict, torch picks only the live state's keys, perhaps with {} as a value."""
    if not given or "state" in given:  # Ranks that wait for a broadcast give None or {}.
        return saved
    states = {name: {k: x for k, x in state.items() if x != {}} for name, state in saved["state"].items()}
    for path, value in given.items():
        name, _, key = path.removeprefix("state.").rpartition(".")
        if name in states and key.endswith(("_codes", "_scales")):
            states[name][key] = value
    return saved | {"state": states}


def _outline(saved: Mapping[str, Any]) -> Any:
    """Its keys, shapes and dtypes."""
    groups = saved["param_groups"]
    states = [saved["state"].get(key, {}) for group in groups for key in group["params"]]
    outlines = tree_map(lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else None, states)
    return [group.keys() for group in groups], outlines


def _from_rank_0(value: Any) -> Any:
    dist.broadcast_object_list(box := [value], src=0)
    return box[0]


def _before_a_full_load(optimizer: Optimizer, template: dict[str, Any], loader: FrameType) -> None:
    """torch is about to copy the file into the template, key by key. Where only one of them has a key, the
    ranks would end up with different state, or with zeros. Then it gets no tensor to fill, and the optimizer
    reads the file by itself."""
    file = _with_codes(loader.f_locals["optim_state_dict"], loader.f_locals["state_dict"])
    broadcasts = loader.f_locals["info"].broadcast_from_rank0
    _pending.pop(optimizer, None)
    is_reader, found = not broadcasts or dist.get_rank() == 0, None
    share: Callable[[Any], Any] = _from_rank_0 if broadcasts else lambda value: value
    try:
        found = checkpoint.read(optimizer, with_residuals(optimizer, file)) if is_reader else None
        is_alike = not found or _outline(file) == _outline(template)
    except Exception as error:
        raise share(error) from None
    if isinstance(verdict := share(None if is_alike or not found else found[1:4]), Exception):
        raise verdict
    if not verdict:
        return

    def state_of(param: Tensor) -> Any:
        state = found and found.state_of(param)  # A view would send its whole storage.
        return share(tree_map_only(Tensor, lambda x: x.to("cpu", copy=broadcasts), state))

    _pending[optimizer] = Checkpoint(optimizer.param_groups, verdict[0], verdict[1], verdict[2], state_of)
    # It needs the file's other keys, and one tensor to tell it the device.
    states = template["state"] = {key: {} for group in template["param_groups"] for key in group["params"]}
    for group, saved in zip(template["param_groups"], file["param_groups"] if found else (), strict=False):
        group.update(saved | {"params": group["params"]})
        for key, saved_key in zip(group["params"], saved["params"], strict=True):
            states[key] = tree_map_only(Tensor, lambda _: None, file["state"].get(saved_key, {}))
    next(iter(states.values()))["device"] = sharding.local(params_of(optimizer)[0]).new_empty(1)


def _name_the_converter() -> None:
    """Sharded files are read before the optimizer is called again, so only torch's error can say it."""

    @wrapping(sys.modules["torch.distributed.checkpoint"].DefaultLoadPlanner, "create_local_plan")
    def _(original: Any, planner: Any) -> Any:
        try:
            return original(planner)
        except (RuntimeError, ValueError) as error:
            roots = {x.rpartition("param_groups.")[0] for x in planner.state_dict if x.endswith(RULE_KEY)}
            if any(f" {root}{part}." in str(error) for root in roots for part in ("state", "param_groups")):
                error.args = (
                    f"{error} If another package or another state_format saved this optimizer, run `ravine "
                    "convert` on the checkpoint first. Otherwise build it with the options that saved it.",
                )
            raise
