"""A parameter's state as plain tensors, which is how it is saved: quantized state as `<name>_codes` and
`<name>_scales`. Packing and unpacking share memory with what they are given."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ravine._backends.fingerprints.portable import is_freed
from ravine._compiler.expr import Stored
from ravine._compiler.floats import Float
from ravine._compiler.roles import Format, is_relative
from ravine._compiler.uses import second_moment
from ravine._distributed import sharding
from ravine._runtime.conversion import Encoded, convert, format_of
from ravine._runtime.counts import Clock
from ravine._runtime.layout import Layout, dtype_name
from ravine._runtime.plain import as_real
from ravine._runtime.quantized import Codes, QuantizedTensor

StateDict = dict[str, Any]
_REMEDY = (
    "Load this model's checkpoint, with the parameters in the same order and groups; if you resize a "
    "parameter, resize all its state alike."
)


def _are_equal(parts: tuple[Tensor, ...], others: tuple[Tensor, ...]) -> bool:
    """Moving state to another device and back leaves a momentum with a copy of the second moment."""
    return parts is others or all(
        other is not None and part.device == other.device and torch.equal(part, other)
        for part, other in zip(parts, others, strict=True)
    )


def packed(state: Mapping[str, Any]) -> StateDict:
    """Codes that do not mean the same under their key, or without their former second moment, are decoded."""
    result, entries = dict(state), {name: sharding.local(value) for name, value in state.items()}
    quantized = {name: entry for name, entry in entries.items() if isinstance(entry, QuantizedTensor)}
    for name, entry in quantized.items():
        source, squares = entry.source, entry.relative_to
        current = quantized.get(second_moment(source.layout.states) or "") if squares else None
        is_orphan = squares and not (current is not None and _are_equal(squares, current.parts))
        if entry.views or source.name != name or is_orphan:
            result[name] = state[name].clone()
        else:
            del result[name]
            arrays = zip(source.encoded.format.arrays(name), entry.parts, strict=True)
            result |= {array.name: source.layout.distributed(part, array) for array, part in arrays}
    return result


def unpacked(saved: Mapping[str, Any], layout: Layout, clock: Clock) -> StateDict:
    """Takes state that lies as the layout says, in any of its codes."""
    state, squares = dict(saved), second_moment(layout.states)
    codes: dict[str, Encoded] = {}
    for name in sorted(layout.states, key=lambda name: name != squares):
        if f"{name}_codes" in saved and (stored_as := saved_format(saved, name, layout.of(name))):
            parts = tuple(sharding.local(state.pop(array.name)) for array in stored_as.arrays(name))
            relative_to = (
                is_relative(stored_as) and squares and (codes.get(squares) or held(saved, squares, layout))
            )
            codes[name] = Encoded(stored_as, parts, relative_to or None)
    relatives = tuple(encoded for encoded in codes.values() if encoded.squares)
    for name, encoded in codes.items():
        source = Codes(name, encoded, layout.of(name), clock, relatives if name == squares else ())
        state[name] = source.layout.distributed(QuantizedTensor(source), Stored(name, layout.precision))
    return state


def missing(saved: Mapping[str, Any], layout: Layout) -> list[str]:
    return [name for name in layout.states if saved.get(name) is None and f"{name}_codes" not in saved]


def others(state: Mapping[str, Any], layout: Layout) -> StateDict:
    """What the step has no use for: a wrapper's entries, and the state of an option that is now off."""
    used = {f"{name}{end}" for name in layout.states for end in ("", "_codes", "_scales")}
    return {key: value for key, value in state.items() if key not in (*used, "step", "weight_residual")}


def local_part(value: Any, array: Stored, layout: Layout) -> Tensor:
    """This rank's part of a saved tensor, which is whole or sharded alike."""
    shape = layout.array_shape(array, layout.shape)
    value = as_real(value) if isinstance(value, Tensor) and layout.is_complex else value
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"the value {value!r}"
        raise ValueError(
            f"The state {array.name!r} has {found}, but a parameter of shape {layout.shape} needs {shape}. "
            + _REMEDY
        )
    # A wrapper that loads with torch's code casts the residual to the weight's dtype, which loses nothing.
    is_cast = array.name == "weight_residual"
    if value.is_complex() or (value.is_floating_point() == ("int" in array.dtype) and not is_cast):
        raise ValueError(
            f"The state {array.name!r} cannot be {value.dtype}. Leave it as the optimizer made it."
        )
    part, cuts = sharding.local(value).detach(), list(sharding.cuts_of(value).values())
    if is_freed(part) or (part.is_meta and layout.device.type != "meta"):
        raise ValueError(f"The state {array.name!r} has no memory. Bring it back before the step.")
    if cuts and cuts != layout.cuts_of(array):
        raise ValueError(
            f"The state {array.name!r} of a parameter of shape {layout.shape} is another rank's part, or "
            "sharded another way. Save and load it with torch.distributed.checkpoint, which re-shards."
        )
    if layout.sharding and not cuts:
        part = layout.sharding.local_part(part, layout.dims(array))
    return part.to_dense() if part.is_sparse else part


def saved_format(saved: Mapping[str, Any], name: str, layout: Layout) -> Format | None:
    """The format that a state is held in, told from its keys, dtypes and shapes alone."""
    role, wanted, _ = layout.states[name]
    if (floats := saved.get(name)) is not None:
        is_float = isinstance(floats, Tensor) and (floats.is_floating_point() or floats.is_complex())
        dtype = floats.dtype.to_real() if is_float else torch.float32
        return Float(dtype_name(dtype), space=wanted.arrays(name)[0].space)
    if (codes := saved.get(f"{name}_codes")) is None or role is None:
        return None
    if not (stored_as := format_of(codes, role, layout)):
        raise ValueError(
            f"The codes of {name!r} are not those of a parameter of shape {layout.shape}. {_REMEDY}"
        )
    return stored_as


def held(saved: Mapping[str, Any], name: str, layout: Layout) -> Encoded | None:
    """This rank's part of one of the rule's states, in whatever format and on whatever device it is."""
    layout, codes = layout.of(name), saved.get(f"{name}_codes")
    if layout.sharding and not layout.block and isinstance(codes, Tensor) and not sharding.is_sharded(codes):
        # The shards may cut through its blocks.
        if not (whole := held(saved, name, layout.unsharded)):
            return None
        floats = whole.parts[0].new_empty(layout.shape, dtype=getattr(torch, layout.precision))
        convert(whole, Encoded(Float(layout.precision), (floats,)), layout.unsharded)
        saved = {name: floats}
    if not (stored_as := saved_format(saved, name, layout)):
        return None
    parts = tuple(local_part(saved.get(array.name), array, layout) for array in stored_as.arrays(name))
    if not is_relative(stored_as):
        return Encoded(stored_as, parts)
    squares = held(saved, second, layout) if (second := second_moment(layout.states)) else None
    return squares and Encoded(stored_as, parts, squares)
