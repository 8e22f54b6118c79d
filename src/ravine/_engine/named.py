"""Quantized state is in a parameter's dict twice: as codes and scales, and under its usual name.

Its owner may replace or delete either between two steps.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ravine._engine import sharding
from ravine._engine.conversion import Encoded, Quantized, format_of
from ravine._engine.counts import Clock
from ravine._engine.dequantized import Dequantized
from ravine._engine.layout import Layout
from ravine._engine.uses import second_moment
from ravine._expressions.expr import Stored
from ravine._formats.roles import Format, Role, is_relative

# Codes that have been given a name. Others in their place are newer than what the name holds.
_named = WeakIdKeyDictionary()


def _quantized(state: Mapping[str, Any]) -> list[str]:
    names = (key.removesuffix("_codes") for key in state if isinstance(key, str) and key.endswith("_codes"))
    return [name for name in names if f"{name}_scales" in state]


def _format(codes: Any, name: str, layout: Layout) -> Format | None:
    # The state of an option that is now off, such as SGD's momentum, is not in the program.
    usual = Role.SQUARES if name.endswith("_sq") else Role.AVERAGE
    role = layout.states[name].role if name in layout.states else usual
    return (
        format_of(codes, role, layout)
        if role and sharding.is_sharded(codes) == bool(layout.sharding)
        else None
    )


def add_names(state: dict[str, Any], whole: Layout, clock: Clock) -> None:
    values, relatives = {}, {}
    for name in _quantized(stored(state)):
        if stored_as := _format(state[f"{name}_codes"], name, whole.of(name)):
            parts = tuple(sharding.local(state[array.name]) for array in stored_as.arrays(name))
            values[name] = Encoded(stored_as, parts)
    squares = second_moment(whole.program.states)
    for name in [name for name, value in values.items() if is_relative(value.format)]:
        if (value := values.pop(name)) and squares in values:
            relatives[name] = value._replace(squares=values[squares])
    for name, value in (values | relatives).items():
        layout, old = whole.of(name), sharding.local(state[name]) if name in state else None
        source = Quantized(value, layout, clock, tuple(relatives.values()) if name == squares else ())
        known = old.source.tensors if isinstance(old, Dequantized) and not old.views else []
        if list(map(id, known)) != list(map(id, source.tensors)):
            state[name] = layout.distributed(Dequantized(source), Stored(name, layout.precision))
            _named[value.parts[0]] = True


def _is_replaced(state: Mapping[str, Any], name: str) -> bool:
    """Whether the entry under the name, or its absence, is newer than the codes."""
    codes, entry = (
        sharding.local(state[f"{name}_codes"]),
        sharding.local(state[name]) if name in state else None,
    )
    is_named = isinstance(codes, Tensor) and codes in _named
    if isinstance(entry, Dequantized) and entry.codes is not None:
        return is_named and entry.codes is not codes
    return is_named or isinstance(entry, Tensor)


def stored(state: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each value once: as codes, or as the floats that its owner has put in their place.

    Its codes are other objects on the same memory, so that their name does not seem to have been deleted.
    """
    result, names = dict(state), _quantized(state)
    current = {
        name: sharding.local(state[f"{name}_codes"]) for name in names if not _is_replaced(state, name)
    }
    for name in names:
        entry = sharding.local(result.pop(name, None))
        squares = (
            isinstance(entry, Dequantized) and entry.codes is current.get(name) and entry.source.value.squares
        )
        # Codes that are relative to a second moment mean nothing without it.
        if name not in current or (
            squares and not any(squares.parts[0] is each for each in current.values())
        ):
            del result[f"{name}_codes"], result[f"{name}_scales"]
            if entry is not None:
                result[name] = state[name].clone() if isinstance(entry, Dequantized) else state[name]
        elif isinstance(codes := state[f"{name}_codes"], Tensor) and sharding.local(codes) in _named:
            result[f"{name}_codes"] = codes.detach()
    return result
