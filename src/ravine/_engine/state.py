"""A parameter's state: making it, reading it as floats, and bringing it into another format.

The saved form is the working form: `step`, a whole number, and one plain tensor for each array.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ravine._engine import named, sharding
from ravine._engine.conversion import Encoded, convert, format_of
from ravine._engine.counts import Clock, checked
from ravine._engine.layout import Layout, dtype_name, torch_dtype
from ravine._engine.memory import zeros
from ravine._engine.plain import as_real, holds_its_values, is_plain
from ravine._engine.uses import second_moment
from ravine._expressions.expr import Space, Stored
from ravine._fingerprints.portable import is_freed
from ravine._formats import roles
from ravine._formats.floats import Float
from ravine._formats.roles import Role

StateDict = dict[str, Any]
_USE_ITS_OWN = (
    "Load this model's checkpoint, with the parameters in the same order and groups; if you resize a "
    "parameter, resize all its state alike."
)


def _is_laid_out(tensor: Tensor, array: Stored, layout: Layout) -> bool:
    return (layout.ordered(tensor) if array.space is Space.ELEMENTS else tensor).is_contiguous()


def _cuts(array: Stored, layout: Layout) -> list[sharding.Cut]:
    return layout.sharding.cuts_for(layout.dims(array)) if layout.sharding else []


def _fits(value: Any, array: Stored, layout: Layout) -> bool:
    if not (isinstance(value, Tensor) and holds_its_values(part := sharding.local(value))):
        return False
    part = as_real(part)
    return (
        as_real(value).shape == layout.array_shape(array, layout.shape)
        and sharding.is_sharded(value) == bool(layout.sharding and layout.dims(array))
        and list(sharding.cuts_of(value).values()) == _cuts(array, layout)
        and part.shape == layout.array_shape(array, layout.local_shape)
        and (part.dtype, part.device) == (torch_dtype(array), layout.device_of(array))
        and (not layout.is_pinned(array) or part.is_pinned() or not part.numel())
        and not (is_freed(part) or part.is_inference() or part.requires_grad)
        and (is_plain(part) or not layout.is_fusable)
        and _is_laid_out(part, array, layout)
    )


def is_ready(state: Mapping[str, Any], layout: Layout) -> bool:
    own = named.stored(state)
    return "step" in own and all(
        _fits(own.get(a.name), a, each) for each in layout.parts for a in each.program.arrays
    )


def _allocate(array: Stored, layout: Layout) -> Tensor:
    order = layout.order if array.space is Space.ELEMENTS else None
    return zeros(
        layout.array_shape(array, layout.local_shape),
        order,
        torch_dtype(array),
        layout.device_of(array),
        layout.is_pinned(array),
    )


def _own_part(value: Any, array: Stored, layout: Layout) -> Tensor:
    """This rank's part of saved state, which is whole or sharded alike, on the parameter's device."""
    shape = layout.array_shape(array, layout.shape)
    value = as_real(value) if isinstance(value, Tensor) and layout.is_complex else value
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"the value {value!r}"
        raise ValueError(
            f"The state {array.name!r} has {found}, but a parameter of shape {layout.shape} needs {shape}. "
            + _USE_ITS_OWN
        )
    if value.is_complex() or value.is_floating_point() == ("int" in array.dtype):
        raise ValueError(
            f"The state {array.name!r} cannot be {value.dtype}. Leave it as the optimizer made it."
        )
    part, cuts = sharding.local(value).detach(), list(sharding.cuts_of(value).values())
    if is_freed(part) or (part.is_meta and layout.device.type != "meta"):
        raise ValueError(f"The state {array.name!r} has no memory. Bring it back before the step.")
    if cuts and cuts != _cuts(array, layout):
        raise ValueError(
            f"The state {array.name!r} of a parameter of shape {layout.shape} is another rank's part, or "
            "sharded another way. Save and load it with torch.distributed.checkpoint, which re-shards."
        )
    if layout.sharding and not cuts:
        part = layout.sharding.own_part(part, layout.dims(array))
    return (part.to_dense() if part.is_sparse else part).to(layout.device_of(array))


def _saved_format(state: Mapping[str, Any], name: str, layout: Layout) -> roles.Format | None:
    """The format that `state` holds a value in, told from its keys, dtypes and shapes alone."""
    role, wanted, _ = layout.states[name]
    if (floats := state.get(name)) is not None:
        is_float = isinstance(floats, Tensor) and (floats.is_floating_point() or floats.is_complex())
        dtype = floats.dtype.to_real() if is_float else torch.float32
        return Float(dtype_name(dtype), space=wanted.arrays(name)[0].space)
    codes = state.get(f"{name}_codes")
    if codes is None or role is None:
        return None
    if not (saved := format_of(codes, role, layout)):
        raise ValueError(
            f"The codes of {name!r} are not those of a parameter of shape {layout.shape}. {_USE_ITS_OWN}"
        )
    layout.check_cuts('Load the checkpoint unsharded with state_format="bf16", and save it again.')
    return saved


def held(state: Mapping[str, Any], name: str, layout: Layout) -> Encoded | None:
    """One of the rule's states, in whatever format `state` holds it."""
    if not (saved := _saved_format(state, name, layout := layout.of(name))):
        return None
    parts = tuple(_own_part(state.get(array.name), array, layout) for array in saved.arrays(name))
    if not roles.is_relative(saved):
        return Encoded(saved, parts)
    return Encoded(saved, parts, squares) if (squares := _squares(state, layout)) else None


def _squares(state: Mapping[str, Any], layout: Layout) -> Encoded | None:
    return held(state, name, layout) if (name := second_moment(layout.states)) else None


def _converted(
    state: Mapping[str, Any],
    name: str,
    layout: Layout,
    wanted: roles.Format,
    clock: Clock | None = None,
    new_squares: Encoded | None = None,
) -> StateDict:
    """One value in the wanted format, as new tensors; zero if the state lacks it."""
    layout = layout.of(name)
    target = Encoded(wanted, tuple(_allocate(array, layout) for array in wanted.arrays(name)), new_squares)
    if source := held(state, name, layout):
        is_exact = isinstance(wanted, Float) and len(source.parts) == 1 and wanted.dtype != "bfloat16"
        if source.formats == target.formats or is_exact:
            for part, old in zip(target.parts, source.parts, strict=True):
                part.copy_(old)
        else:
            convert(source, target, layout, clock.for_an_edit if clock else None)
    arrays = zip(wanted.arrays(name), target.parts, strict=True)
    return {array.name: layout.distributed(part, array) for array, part in arrays}


def others(state: Mapping[str, Any], layout: Layout) -> StateDict:
    """What the step has no use for: a wrapper's own entries, and the state of an option that is now off."""
    own = {f"{name}{end}" for name in layout.states for end in ("", "_codes", "_scales")}
    return {key: value for key, value in state.items() if key not in (*own, "step", "weight_residual")}


def rebuilt(
    state: Mapping[str, Any], layout: Layout, clock: Clock | None = None, keeps_codes: bool = False
) -> StateDict:
    """The rule's state in the layout's formats and on its device. What is missing starts at zero.

    With a clock it is an optimizer's own state, whose tensors stay where they fit. Otherwise all is copied.
    `keeps_codes` leaves quantized state in the code that it has, and so with exactly its values.
    """
    state, program = named.stored(state), layout.program
    is_new = layout.states and missing(state, layout) == list(layout.states)
    result: StateDict = {"step": checked(0 if is_new else state.get("step", 0))}
    fitting = {
        a.name
        for each in layout.parts
        for a in each.program.arrays
        if clock and _fits(state.get(a.name), a, each)
    }
    with torch.inference_mode(False), torch.no_grad():
        squares = second_moment(program.states)
        for name in sorted(layout.states, key=lambda name: name != squares):  # which others may refer to
            if len((wanted := layout.states[name].format).arrays(name)) > 1 and keeps_codes:
                wanted = (
                    format_of(state.get(f"{name}_codes"), layout.states[name].role, layout.of(name)) or wanted
                )
            keys, is_relative = [array.name for array in wanted.arrays(name)], roles.is_relative(wanted)
            if fitting.issuperset([*keys, f"{squares}_codes"] if is_relative else keys):
                result |= {key: state[key] for key in keys}
            else:
                new_squares = _squares(result, layout) if is_relative else None
                result |= _converted(state, name, layout, wanted, clock, new_squares)
        for array in program.arrays:
            if array.name not in result:  # the weight's residual
                part = _allocate(array, layout)
                if array.name in state:
                    part.copy_(_own_part(state[array.name], array, layout))
                result[array.name] = layout.distributed(part, array)
    return result


def repair(state: StateDict, layout: Layout, weight: Tensor, clock: Clock) -> None:
    """Makes an optimizer's own state fit the layout, in the same dict, since others may hold that."""
    own = named.stored(state)
    new = rebuilt(own, layout, clock)
    copy_weights(new, layout, weight, missing(own, layout) if new["step"] else ())
    new |= others(state, layout)
    state.clear()
    state.update(new)


def missing(state: Mapping[str, Any], layout: Layout) -> list[str]:
    return [name for name in layout.states if state.get(name) is None and f"{name}_codes" not in state]


def decoded(state: Mapping[str, Any], layout: Layout, dtype: str) -> dict[str, Tensor]:
    """Each of the rule's states as one float tensor, whatever format it is kept in."""
    state = named.stored(state)
    result: dict[str, Tensor] = {}
    with torch.no_grad():
        for name, (_, own, _) in layout.states.items():
            result |= _converted(state, name, layout, Float(dtype, space=own.arrays(name)[0].space))
    return result


def copy_weights(state: StateDict, layout: Layout, weight: Tensor, names: Any = None) -> None:
    """Starts the states that are copies of the weight, or those of them that are among `names`."""
    for name, (role, *_) in layout.states.items():
        if role is Role.WEIGHTS and (names is None or name in names):
            as_real(sharding.local(state[name])).copy_(as_real(weight).detach())


def in_floats_unless_by_rows(state: Mapping[str, Any], layout: Layout) -> StateDict:
    """Decodes what a shard, and format 1, would not have quantized. A distributed checkpoint then has the
    same keys on any number of ranks, and in every release."""
    result = dict(state := named.stored(state))
    for name in layout.states:
        if f"{name}_codes" in result and not (layout.is_coded_by_rows or name in layout.matrix_states):
            result |= _converted(state, name, layout, Float(layout.precision))
            del result[f"{name}_codes"], result[f"{name}_scales"]
    return result
