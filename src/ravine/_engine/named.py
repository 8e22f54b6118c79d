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
from ravine._expressions.expr import Stored
from ravine._formats.roles import Format, Role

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
    for name in _quantized(stored(state)):
        layout = whole.of(name)
        if stored_as := _format(state[f"{name}_codes"], name, layout):
            codes, scales = (sharding.local(state[array.name]) for array in stored_as.arrays(name))
            old = sharding.local(state[name]) if name in state else None
            if not (isinstance(old, Dequantized) and old.codes is codes and old.source.parts[1] is scales):
                named = Dequantized(Quantized(Encoded(stored_as, (codes, scales)), layout, clock))
                state[name] = layout.distributed(named, Stored(name, layout.precision))
                _named[codes] = True


def stored(state: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each value once: as codes, or as the floats that its owner has put in their place.

    Its codes are other objects on the same memory, so that their name does not seem to have been deleted.
    """
    result = dict(state)
    for name in _quantized(state):
        codes, entry = sharding.local(state[f"{name}_codes"]), sharding.local(result.pop(name, None))
        is_named = isinstance(codes, Tensor) and codes in _named
        if isinstance(entry, Dequantized) and entry.codes is not None:
            is_replaced = is_named and entry.codes is not codes
        else:
            is_replaced = is_named or isinstance(entry, Tensor)
        if is_replaced:
            del result[f"{name}_codes"], result[f"{name}_scales"]
            if entry is not None:
                result[name] = state[name].clone() if isinstance(entry, Dequantized) else state[name]
        elif is_named:
            result[f"{name}_codes"] = state[f"{name}_codes"].detach()
    return result
