"""Reads optimizer options that were typed as text: `weight_decay=0.1 betas=0.9,0.99`."""

import re
from typing import Any

from ravine._config.tree import from_pairs, readable

_KEY = re.compile(r"(?<![\w.])([A-Za-z_]\w*+)\s*+=")
# What separates and wraps the pairs in shells, GUIs and Trainer's comma-separated string.
_PADDING = " \t\r\n\u00a0,;\"'\u201c\u201d\u2018\u2019\\"


def _pairs(text: Any, field: str) -> list[tuple[str, Any]]:
    if isinstance(text, dict):
        return list(text.items())
    if not isinstance(text, str):
        raise ValueError(f"{field} holds {text!r} where key=value is expected.")
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    before, *parts = (part.strip(_PADDING) for part in _KEY.split(text))
    if before.removeprefix(f"--{field}").strip(_PADDING):
        raise ValueError(f"{field} holds {before!r} where key=value is expected, as in weight_decay=0.1.")
    return list(zip(parts[::2], parts[1::2], strict=True))


def parse_arguments(value: Any, field: str) -> dict[str, Any]:
    """Options from a mapping, one string or a list of strings. Values stay text; none is evaluated."""
    if value is None:
        return {}
    items = value if isinstance(value, list) else [value]
    options: dict[str, Any] = readable(from_pairs(p for item in items for p in _pairs(item, field)), (field,))
    return options
