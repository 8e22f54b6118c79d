"""The form in which state goes into a distributed checkpoint.

torch loads one by filling the live optimizer's state dict, and fails on a key or a shape that the file lacks.
So these must be the same on any number of ranks, at any step and in every release.
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ravine._compiler.expr import is_4_bit
from ravine._compiler.roles import Role, state_format
from ravine._distributed import sharding
from ravine._optimizer.added import ADDED_KEY
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.settings import Group
from ravine._runtime.layout import Layout, dtype_name
from ravine._runtime.saved_form import StateDict, others
from ravine._runtime.store import decoded, in_current_formats

# A schedule-free optimizer has this entry only after eval(), so it travels in the low 16 bits of a wider `z`.
_RESIDUAL = "eval_residual"


def _wider_z(param: Tensor, group: Mapping[str, Any]) -> torch.dtype:
    stored_as = state_format(Role.WEIGHTS, group["state_format"], dtype_name(param.dtype), 0)
    return torch.float32 if stored_as.arrays("")[0].dtype == "bfloat16" else torch.float64


def _words(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A view with each element's 16-bit words along a new last dimension, the lowest first."""
    return sharding.local(tensor).unsqueeze(-1).view(dtype)


def _dtypes(group: Group) -> dict[str, int]:
    return dict(Counter(dtype_name(param.dtype) for param in group["params"]))


def fixed_state(saved: StateDict, param: Tensor, group: Group, layout: Layout) -> StateDict:
    if any(f"{name}_codes" in saved for name in layout.states):
        saved = in_current_formats(saved, param, layout) | others(saved, layout)  # not an earlier release's
    saved, source = dict(saved), saved
    for name, (role, stored_as, _) in layout.states.items():
        array, part = stored_as.arrays(name)[0], layout.of(name)
        had_4_bits = group["state_format"] == "4bit" and role in (Role.AVERAGE, Role.SQUARES)
        if (codes := saved.get(f"{name}_codes")) is None:
            continue
        if not (layout.is_coded_by_rows or name in layout.matrix_states):  # A shard would keep floats.
            saved[name] = decoded(source, name, layout)
            del saved[array.name], saved[f"{name}_scales"]
        elif had_4_bits and not is_4_bit(array.dtype):
            # Format 1 had 4 bits here, so two codes share an entry. It is an int32, since NCCL has no int16.
            flat, halved = sharding.local(codes).flatten(), array._replace(dtype="uint4")
            pairs = torch.nn.functional.pad(flat.view(torch.uint8), (0, len(flat) % 2)).int()
            joined = (pairs[::2] | pairs[1::2] << 8).view(part.array_shape(halved, part.local_shape))
            saved[array.name] = part.distributed(joined, halved)
    if "train_mode" in group and "z" in saved and param.dtype.itemsize == 2:
        saved["z"] = saved["z"].to(_wider_z(param, group), copy=True)
        if (residual := saved.pop(_RESIDUAL, None)) is not None:
            _words(saved["z"], param.dtype)[..., 0].copy_(sharding.local(residual))
    return saved


def fixed_group(saved: Group, live: Group, optimizer: Optimizer) -> Group:
    """The flattened form needs every live key. An empty dict has nothing to look up in the file."""
    added = json.loads(saved[ADDED_KEY])
    if not live.get("train_mode", True) and any(param.dtype.itemsize == 2 for param in live["params"]):
        added[_RESIDUAL] = _dtypes(live)
    placeholders: Group = {name: {} for name in optimizer._rule.added}
    return saved | placeholders | {ADDED_KEY: json.dumps(added, sort_keys=True)}


def with_residuals(optimizer: Optimizer, saved: Any) -> Any:
    """Takes them out of `z`, as views. If the weights have other dtypes by now, they are mere rounding."""
    groups = saved.get("param_groups", ())
    if not any(_RESIDUAL in str(group.get(ADDED_KEY)) for group in groups):
        return saved
    result: dict[str, Any] = {"state": dict(saved["state"]), "param_groups": list(map(dict, groups))}
    for group, live in zip(result["param_groups"], optimizer.param_groups, strict=False):
        is_same = (added := json.loads(group[ADDED_KEY])).pop(_RESIDUAL, None) == _dtypes(live)
        group[ADDED_KEY] = json.dumps(added)
        for key, param in zip(group["params"] if is_same else (), live["params"], strict=False):
            if param.dtype.itemsize == 2 and "z" in (state := result["state"].get(key, {})):
                words = _words(z := state["z"].to(_wider_z(param, group)), param.dtype)
                parts = {
                    _RESIDUAL: words[..., 0],
                    "z": words[..., 1] if z.itemsize == 4 else sharding.local(z),
                }
                for name in parts if sharding.is_sharded(z) else ():
                    parts[name] = sharding.Sharding(z).wrap(parts[name], z.shape, range(z.ndim))
                result["state"][key] = state | parts
    return result
