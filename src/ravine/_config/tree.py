"""A config in memory: dicts with text keys, lists and plain values."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a value with no single meaning. It is an error only where the value is needed."""

    reason: str


def spell(path: KeyPath) -> str:
    """A path as users know it from their tools: config.process[0].train."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def readable(value: Any, path: KeyPath) -> Any:
    """The value, after checking that no part of it is unreadable."""
    if isinstance(value, Unreadable):
        raise ValueError(f"Cannot read {spell(path)}: {value.reason}")
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            readable(child, (*path, key))
    return value


def same(first: Any, second: Any) -> bool:
    """Whether two values say the same, one of them perhaps as text."""
    try:
        return first is second or float(first) == float(second)
    except (TypeError, ValueError, OverflowError):
        return bool(first == second)


def from_pairs(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A dict in which a key that is given two different values is unreadable."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping and not same(mapping[key], value):
            mapping[key] = Unreadable("it is given twice, with different values. Remove one.")
        else:
            mapping[key] = value
    return mapping
