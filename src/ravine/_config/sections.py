"""Splits a config into its mappings, and looks keys up from the one that names the optimizer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ravine._config.tree import KeyPath, from_pairs, readable, same, spell
from ravine._optimizer.options import parse_flag

# Sections whose keys look like the optimizer's but mean something else.
_UNRELATED = {
    *("variables", "meta", "metadata", "deepspeed", "data", "datasets", "callbacks", "loggers"),
    *("optimizer_params", "optim_args", "param_groups", "network_args", "lr_groups"),
    *("lr_scheduler_args", "lr_scheduler_params", "lr_scheduler_kwargs"),
}


def clean_key(key: str) -> str:
    """Keys copied from a command line keep their dashes."""
    return key.strip().lstrip("-").replace("-", "_").lower()


def is_blank(value: Any) -> bool:
    """GUIs save a field that was left empty as "", and argparse dumps it as null."""
    return value is None or (isinstance(value, str | list | dict) and not (value and str(value).strip()))


@dataclass(frozen=True)
class Section:
    path: KeyPath
    mapping: dict[str, Any]
    # The keys that have a value, under their clean names.
    keys: dict[str, Any]

    @property
    def label(self) -> str:
        return spell(self.path) or "the top level"


def list_sections(node: Any, path: KeyPath = ()) -> Iterator[Section]:
    if isinstance(node, dict):
        stated = ((clean_key(key), value) for key, value in node.items() if not is_blank(value))
        yield Section(path, node, from_pairs(stated))
        for key, child in node.items():
            if key not in _UNRELATED:
                yield from list_sections(child, (*path, key))
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from list_sections(child, (*path, index))


def number(value: Any) -> float | None:
    """For what only advice reads. An odd value is None, and does not keep the optimizer from being built."""
    try:
        found = float(value[0] if isinstance(value, list) and value else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return found if math.isfinite(found) else None


def count(value: Any) -> int | None:
    found = number(value)
    return int(found) if found and found >= 1 else None


@dataclass
class View:
    """The config's keys as seen from `anchor`, the section that names the optimizer."""

    anchor: Section
    # Where else the tool looks for a key.
    sections: list[Section]
    # The tool merges all sections into one, so a key in the anchor has no precedence.
    is_merged: bool = False
    # Command-line arguments that the config holds.
    overrides: dict[str, str] = field(default_factory=dict)

    def get(self, key: str, *, headings: bool = False) -> Any:
        """The key's one value, or None. A mapping counts as a value only with `headings`."""
        if key in self.overrides:
            return self.overrides[key]
        scope = [self.anchor] if key in self.anchor.keys and not self.is_merged else self.sections
        found = [
            ((*each.path, key), each.keys[key])
            for each in scope
            if key in each.keys and (headings or not isinstance(each.keys[key], dict))
        ]
        # A heading may carry the name of a key below it: [optimizer_args.args.optimizer_args].
        found = [(path, value) for path, value in found if self.anchor.path[: len(path)] != path]
        for path, value in found:
            if not same(readable(value, path), found[0][1]):
                raise ValueError(
                    f"{key} is ambiguous: {spell(found[0][0])} is {found[0][1]!r} "
                    f"but {spell(path)} is {value!r}. Remove one."
                )
        return found[0][1] if found else None

    def flag(self, key: str) -> bool:
        return parse_flag(key, self.get(key) or False)

    def first(self, *keys: str, default: Any = None) -> Any:
        """For what only advice reads: the first of these keys that has a clear value."""
        for key in keys:
            try:
                if (value := self.get(key)) is not None:
                    return value
            except ValueError:
                continue
        return default
