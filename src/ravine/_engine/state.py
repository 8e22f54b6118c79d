"""A parameter's state: making it, reading it as floats, and bringing it into another format.

The saved form is the working form: `step`, a whole number, and one plain tensor for each array.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import Uploads
from ravine._backends.eager.backend import EAGER
from ravine._backends.interface import Active, Tensors
from ravine._engine import sharding
from ravine._engine.counts import checked
from ravine._engine.host import HostProgram
from ravine._engine.layout import Layout, dtype_name, is_plain, torch_dtype
from ravine._engine.linear import Output, linearise
from ravine._engine.memory import zeros
from ravine._expressions.expr import Expr, Space, Stored
from ravine._fingerprints.portable import is_freed
from ravine._formats import roles
from ravine._formats.floats import Float
from ravine._formats.noise import noise
from ravine._formats.roles import Role

StateDict = dict[str, Any]


def _is_laid_out(tensor: Tensor, array: Stored, layout: Layout) -> bool:
    return (layout.ordered(tensor) if array.space is Space.ELEMENTS else tensor).is_contiguous()


def _cuts(array: Stored, layout: Layout) -> list[sharding.Cut]:
    return layout.sharding.cuts_for(layout.dims(array)) if layout.sharding else []


def _fits(value: Any, array: Stored, layout: Layout) -> bool:
    if not isinstance(value, Tensor) or value.shape != layout.array_shape(array, layout.shape):
        return False
    part = sharding.local(value)
    return (
        sharding.is_sharded(value) == bool(layout.sharding and layout.dims(array))
        and list(sharding.cuts_of(value).values()) == _cuts(array, layout)
        and part.shape == layout.array_shape(array, layout.local_shape)
        and (part.dtype, part.device) == (torch_dtype(array), layout.device)
        and not is_freed(part)
        and (is_plain(part) or not layout.is_fusable)
        and _is_laid_out(part, array, layout)
    )


def is_ready(state: Mapping[str, Any], layout: Layout) -> bool:
    arrays = layout.program.arrays
    return (
        len(state) == len(arrays) + 1
        and "step" in state
        and all(_fits(state.get(array.name), array, layout) for array in arrays)
    )


def _allocate(array: Stored, layout: Layout) -> Tensor:
    order = layout.order if array.space is Space.ELEMENTS else None
    return zeros(layout.array_shape(array, layout.local_shape), order, torch_dtype(array), layout.device)


def _distribute(part: Tensor, array: Stored, layout: Layout) -> Tensor:
    if layout.sharding and layout.dims(array):
        return layout.sharding.wrap(part, layout.array_shape(array, layout.shape), layout.dims(array))
    return part


def _own_part(value: Any, array: Stored, layout: Layout) -> Tensor:
    """This rank's part of saved state, which is whole or sharded alike, on the parameter's device."""
    shape = layout.array_shape(array, layout.shape)
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"the value {value!r}"
        raise ValueError(
            f"The state {array.name!r} has {found}, but a parameter of shape {layout.shape} needs {shape}. "
            "Use this model's checkpoint, with the parameters in the same order and groups."
        )
    part, cuts = sharding.local(value).detach(), list(sharding.cuts_of(value).values())
    if is_freed(part):
        raise ValueError(f"The state {array.name!r} has no memory. Bring it back before the step.")
    if cuts and cuts != _cuts(array, layout):
        raise ValueError(
            f"The state {array.name!r} of a parameter of shape {layout.shape} is another rank's part, or "
            "sharded another way. Save and load it with torch.distributed.checkpoint, which re-shards."
        )
    if layout.sharding and not cuts:
        part = layout.sharding.own_part(part, layout.dims(array))
    return part.to(layout.device)


def _saved_format(state: Mapping[str, Any], name: str, layout: Layout) -> roles.Format | None:
    """The format that `state` holds a value in, told from its keys, dtypes and shapes."""
    role, wanted = layout.program.states[name]
    if name in state:
        dtype = state[name].dtype if isinstance(state[name], Tensor) else torch.float32
        return Float(dtype_name(dtype), space=wanted.arrays(name)[0].space)
    codes = state.get(f"{name}_codes")
    if codes is None or role is None:
        return None
    bits = "8bit" if codes.numel() == math.prod(layout.shape) else "4bit"
    saved = roles.state_format(role, bits, "float32", layout.possible_block)
    if torch_dtype(saved.arrays(name)[0]) != codes.dtype:
        raise ValueError(
            f"The codes of {name!r} ({codes.dtype}, shape {tuple(codes.shape)}) are not those of a parameter "
            f"of shape {layout.shape}. Use the checkpoint of this model, as it was saved."
        )
    layout.check_cuts('Load the checkpoint unsharded with state_format="bf16", and save it again.')
    return saved


def _evaluate(outputs: Mapping[Stored, Expr], tensors: Mapping[Stored, Tensor], layout: Layout) -> None:
    if layout.device.type == "meta":
        return
    writes = [Output("store", *pair) for pair in outputs.items()]
    dtype = "float64" if any(array.dtype == "float64" for array in tensors) else "float32"
    kernel, arrays, scalars = linearise(writes, Space.ELEMENTS, dtype, {})
    operands = [Tensors([tensors[array]], np.zeros(1, np.int64)) for array in arrays]
    host = HostProgram(scalars)
    launch = EAGER.bind(kernel, [layout.grid(Space.ELEMENTS)], layout.device)
    launch(operands, host(dict.fromkeys(host.leaves, np.float64(0)), Uploads(layout.device)), Active.of([0]))


def _convert(state: Mapping[str, Any], name: str, layout: Layout, wanted: roles.Format) -> StateDict:
    """One value in the wanted format, as new tensors; zero if the state lacks it."""
    parts = {array: _allocate(array, layout) for array in wanted.arrays(name)}
    if saved := _saved_format(state, name, layout):
        sources = {array: _own_part(state.get(array.name), array, layout) for array in saved.arrays(name)}
        if saved == wanted or (isinstance(wanted, Float) and name in state and wanted.dtype != "bfloat16"):
            for part, source in zip(parts.values(), sources.values(), strict=True):
                part.copy_(source)
        else:
            targets = {array._replace(name=f"new {array.name}"): part for array, part in parts.items()}
            encoded = wanted.encode(saved.decode(name), noise(0))
            _evaluate(dict(zip(targets, encoded, strict=True)), sources | targets, layout)
    return {array.name: _distribute(part, array, layout) for array, part in parts.items()}


def rebuilt(state: Mapping[str, Any], layout: Layout) -> StateDict:
    """A copy of the state in the layout's formats and on its device. What is missing starts at zero."""
    with torch.inference_mode(False), torch.no_grad():
        result: StateDict = {"step": checked(state.get("step", 0))}
        for name, (_, wanted) in layout.program.states.items():
            result |= _convert(state, name, layout, wanted)
        for array in layout.program.arrays:
            if array.name not in result:  # the weight's residual
                part = _allocate(array, layout)
                if array.name in state:
                    part.copy_(_own_part(state[array.name], array, layout))
                result[array.name] = _distribute(part, array, layout)
    return result


def missing(state: Mapping[str, Any], layout: Layout) -> list[str]:
    return [name for name in layout.program.states if name not in state and f"{name}_codes" not in state]


def check_not_a_template(state: Mapping[str, Any], layout: Layout, saved_format: str) -> None:
    """Distributed checkpoint fills in the live optimizer's tensors, and leaves those that the file lacks
    as they are. Their zeros must not pass for saved state."""
    for name, (role, _) in layout.program.states.items():
        if role is not None and role is not Role.WEIGHTS:
            saved = roles.state_format(role, saved_format, "float32", layout.possible_block)
            if foreign := state.keys() & {name, f"{name}_codes"} - {a.name for a in saved.arrays(name)}:
                raise ValueError(
                    f"The checkpoint was saved with state_format={saved_format!r}, which has no "
                    f"{foreign.pop()!r}. Distributed checkpoint needs the same state_format on both sides."
                )


def decoded(state: Mapping[str, Any], layout: Layout, dtype: str) -> dict[str, Tensor]:
    """Each of the rule's states as one float tensor, whatever format it is kept in."""
    result: dict[str, Tensor] = {}
    with torch.no_grad():
        for name, (_, own) in layout.program.states.items():
            result |= _convert(state, name, layout, Float(dtype, space=own.arrays(name)[0].space))
    return result


def copy_weights(state: StateDict, layout: Layout, weight: Tensor) -> None:
    for name, (role, _) in layout.program.states.items():
        if role is Role.WEIGHTS:
            sharding.local(state[name]).copy_(weight.detach())
