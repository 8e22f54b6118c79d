"""Refuses a checkpoint that cannot belong to these parameters."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ravine._compiler import roles
from ravine._compiler.roles import Role
from ravine._distributed import sharding
from ravine._optimizer.settings import Group
from ravine._runtime.layout import Layout
from ravine._runtime.saved_form import held, local_part, missing

_REMEDY = "Use the checkpoint of this model, as it was saved."
# DDP, torch.compile, FSDP and activation checkpointing put these into a parameter's name.
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def _bare_names(groups: Sequence[Group]) -> list[str]:
    names = (str(name) for group in groups for name in group.get("param_names", ()))
    return [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]


def check_parameters(saved: Mapping[str, Any], live_groups: Sequence[Group]) -> None:
    groups = saved["param_groups"]
    counts, live_counts = ([len(group["params"]) for group in each] for each in (groups, live_groups))
    if counts != live_counts:
        raise ValueError(
            f"The checkpoint's groups hold {counts} parameters, but this optimizer's hold {live_counts}. "
            "Build the optimizer with the same groups as the run that saved it."
        )
    keys = [key for group in groups for key in group["params"]]
    if any(saved["state"].values()) and keys and saved["state"].keys().isdisjoint(keys):  # as after JSON
        raise ValueError(
            f"The checkpoint's state has keys such as {next(iter(saved['state']))!r}, but its groups list "
            f"{keys[0]!r} and so on. {_REMEDY}"
        )
    names, live = _bare_names(groups), _bare_names(live_groups)
    if len(names) != len(live) or any(isinstance(key, str) for key in keys):  # Those were matched by name.
        return
    differing = [pair for pair in zip(names, live, strict=True) if pair[0] != pair[1]]
    if moved := [pair for pair in differing if pair[0] in live]:
        raise ValueError(
            f"The checkpoint has the state of {moved[0][0]!r} where this optimizer has {moved[0][1]!r}. "
            "Give it the parameters in the order in which they were saved."
        )
    if others := [pair for pair in differing if not (pair[0].endswith(pair[1]) or pair[1].endswith(pair[0]))]:
        warnings.warn(
            f"The state of {others[0][0]!r} is loaded into {others[0][1]!r}. Unless that is the same "
            "parameter under a new name, this is another model's checkpoint.",
            stacklevel=2,
        )


def check_keys(saved: Mapping[str, Any], layout: Layout, saved_format: str | None) -> None:
    """`saved_format` is the checkpoint's, where it is not the live optimizer's."""
    absent = missing(saved, layout)
    if "step" not in saved and absent != list(layout.states):
        absent = ["step"]
    if absent and saved.get("step", "step" in absent):
        raise ValueError(
            f"The checkpoint has {list(saved)} for a parameter of shape {layout.shape}, which needs "
            f"{absent} too. {_REMEDY} A distributed checkpoint must be loaded with the options that saved it."
        )
    # Distributed checkpoint fills in the live optimizer's tensors, and leaves those that the file lacks
    # as they are. Their zeros must not pass for saved state.
    for name, (role, *_) in layout.states.items() if saved_format else ():
        if role is not None and role is not Role.WEIGHTS and (part := layout.of(name)).is_coded_by_rows:
            arrays = roles.state_format(role, str(saved_format), "float32", part.possible_block).arrays(name)
            if foreign := saved.keys() & {name, f"{name}_codes"} - {array.name for array in arrays}:
                raise ValueError(
                    f"The checkpoint was saved with state_format={saved_format!r}, which has no "
                    f"{foreign.pop()!r}. Convert a distributed checkpoint with `ravine convert` first."
                )


def _smallest(tensor: Tensor) -> float:
    return float(tensor.min()) if tensor.numel() and not tensor.is_meta else 0.0


def check_values(saved: Mapping[str, Any], layout: Layout) -> bool:
    """Gives whether the state has a NaN, as that of a run which has diverged may."""
    has_nan, layout = False, layout if sharding.any_sharded(saved.values()) else layout.unsharded
    for array in layout.program.arrays:
        if array.name == "weight_residual" and array.name in saved:
            local_part(saved[array.name], array, layout)
    for name, (*_, is_signed) in layout.states.items():
        if value := held(saved, name, layout):
            floats = value.parts[-1]  # of codes, their scales
            is_nan = (smallest := _smallest(floats)) != smallest
            has_flag = value.format.arrays(name)[0].dtype == "uint4"  # in its scale's sign
            if (
                not has_flag
                and (not is_signed or len(value.parts) > 1)
                and (smallest < 0 or (is_nan and bool((floats < 0).any())))
            ):
                raise ValueError(
                    f"The checkpoint's {name!r} for a parameter of shape {layout.shape} has negative values, "
                    f"which no step can give. {_REMEDY}"
                )
            has_nan |= is_nan
    return has_nan
