"""Finds the mappings of a config that hold the optimizer's settings, and looks keys up from there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ravine._config.layouts import Layout
from ravine._config.tree import KeyPath, Unreadable, from_pairs, readable, same, spell

# Sections whose keys look like the optimizer's but mean something else.
_UNRELATED = {
    *("variables", "meta", "metadata", "deepspeed", "data", "datasets", "callbacks", "loggers"),
    *("optimizer_params", "optim_args", "param_groups", "network_args"),
    *("lr_scheduler_args", "lr_scheduler_params", "lr_scheduler_kwargs"),
}
_FLAG = re.compile(r"(?:^|\s)--([\w-]++)=?")


def _clean_key(key: str) -> str:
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
        stated = ((_clean_key(key), value) for key, value in node.items() if not is_blank(value))
        yield Section(path, node, from_pairs(stated))
        for key, child in node.items():
            if key not in _UNRELATED:
                yield from list_sections(child, (*path, key))
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from list_sections(child, (*path, index))


def holds_name(section: Section, key: str, layout: Layout) -> bool:
    """A name is text, and a block is a mapping or a list: `optimizer:` is used for both."""
    value = section.keys.get(key)
    if value is None or isinstance(value, Unreadable):
        return value is not None
    if not layout.one_block:
        return not isinstance(value, dict | list)
    # `[optimizer]` may also be a heading above another tool's keys.
    is_heading = isinstance(value, dict) and not {"optim", "optimizer", "optimizer_type"}.isdisjoint(value)
    return isinstance(value, dict | list) and not is_heading


def named_sections(sections: list[Section], layout: Layout) -> list[Section]:
    return [each for each in sections if any(holds_name(each, key, layout) for key in layout.name_keys)]


def anchor_sections(sections: list[Section], layout: Layout) -> list[Section]:
    """The sections that name an optimizer or, where the tool's default is meant, that set it up."""
    if named := named_sections(sections, layout):
        return named
    if layout.one_block:
        return [each for each in sections[:1] if is_bare_block(each)]
    for keys in ({layout.lr_key}, {layout.args_key, *layout.name_flags, *layout.option_keys}):
        if found := [each for each in sections if not keys.isdisjoint(each.keys)]:
            return found
    if layout.spread:
        return [each for each in sections if not layout.marks.isdisjoint(each.keys)][:1]
    return [each for each in sections if each.path[-1:] == ("train",)]


def is_bare_block(section: Section) -> bool:
    """Whether this is what stands under llm-foundry's `optimizer:`, passed on its own."""
    return isinstance(section.keys.get("name"), str) and not any(
        isinstance(value, dict) for value in section.keys.values()
    )


@dataclass
class View:
    """The config's keys as seen from the section that names the optimizer."""

    anchor: Section
    sections: list[Section]
    layout: Layout
    overrides: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.layout.command_line_key:
            _, *parts = _FLAG.split(str(self.get(self.layout.command_line_key) or ""))
            for flag, text in zip(parts[::2], parts[1::2], strict=True):
                self.overrides[_clean_key(flag)] = text.strip().strip("\"'") or "true"

    def get(self, key: str, *, headings: bool = False) -> Any:
        """The key's one value, or None. A mapping counts as a value only with `headings`."""
        if key in self.overrides:
            return self.overrides[key]
        found = [
            ((*each.path, key), each.keys[key])
            for each in self._scope(key)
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

    def _scope(self, key: str) -> list[Section]:
        if not self.layout.spread or (key in self.anchor.keys and not self.layout.merges_sections):
            return [self.anchor]
        return self.sections
