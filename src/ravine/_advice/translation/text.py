"""Prints a translated block as YAML, TOML or JSON, with the reasons as comments where there are any."""

import json
import math
import re
from typing import Any

from ravine._advice.translation.config import OptimizerBlock
from ravine._advice.translation.targets import Setting

# The keys under which a tool takes options as `key=value` text, not as a mapping.
_LIST_KEY, _STRING_KEY = "optimizer_args", "optim_args"


def write_block(block: OptimizerBlock, syntax: str) -> str:
    """`syntax` is "yaml", "toml" or "json"."""
    tree: dict[str, Any] = {}
    for (*parents, key), setting in block.entries.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = setting
    if syntax == "json":
        return json.dumps(_values(tree, block.has_one_string), indent=2)
    return "\n".join(_lines(tree, syntax == "toml"))


def _pairs(options: dict[str, Setting], quote: bool) -> list[str]:
    """A list's values are read as Python literals, and a string's as they stand."""
    spell = repr if quote else str
    return [f"{key}={spell(setting.value)}".replace(" ", "") for key, setting in options.items()]


def _values(tree: dict[str, Any], has_one_string: bool = False) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, node in tree.items():
        if isinstance(node, Setting):
            plain[key] = node.value
        elif key == _LIST_KEY:
            pairs = _pairs(node, quote=True)
            plain[key] = " ".join(pairs) if has_one_string else pairs
        else:
            plain[key] = ",".join(_pairs(node, quote=False)) if key == _STRING_KEY else _values(node)
    return plain


def _lines(tree: dict[str, Any], toml: bool, prefix: str = "") -> list[str]:
    equals = " = " if toml else ": "
    lines = []
    for key, node in tree.items():
        start = f"{prefix}{key}{equals}"
        if isinstance(node, Setting):
            lines.append(_commented(start + _literal(node.value, toml), node.reason))
        elif key == _LIST_KEY:
            items = zip(_pairs(node, quote=True), node.values(), strict=True)
            lines += [f"{start}[", *(_commented(f"  {_literal(x, toml)},", y.reason) for x, y in items), "]"]
        elif key == _STRING_KEY:
            lines += [f"# {option}: {each.reason}" for option, each in node.items()]
            lines.append(start + _literal(",".join(_pairs(node, quote=False)), toml))
        elif toml:
            lines += _lines(node, toml, f"{prefix}{key}.")
        else:
            lines += [start.rstrip(), *_lines(node, toml, prefix + "  ")]
    return lines


def _commented(line: str, reason: str) -> str:
    return f"{line}  # {reason}" if reason else line


def _literal(value: Any, toml: bool) -> str:
    match value:
        case float() if math.isfinite(value):
            # YAML 1.1 reads 1e-05, without a point, as text.
            return re.sub(r"^(\d+)e", r"\1.0e", repr(value))
        case list() | tuple():
            return f"[{', '.join(_literal(item, toml) for item in value)}]"
        case dict():
            items = (f"{key}{' =' if toml else ':'} {_literal(item, toml)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        case None if toml:
            return '"none"'
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
