"""Reads the one block in which llm-foundry and Composer describe their optimizer."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ravine._config.choices import Choice, choose, own_options
from ravine._config.recipes import parse_options
from ravine._config.sections import View, is_blank
from ravine._config.tree import KeyPath, readable, spell

_OVERRIDE = re.compile(r"(?<![\w.])optimizer\.(\w++)=(\S++)")


class GroupPattern(NamedTuple):
    """The parameters whose names contain a match of `pattern` get `options`."""

    pattern: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Block:
    name: Any
    settings: dict[str, Any]
    path: KeyPath
    section: dict[str, Any]


def _launcher_overrides(view: View) -> dict[str, str]:
    """An mcli job may override its parameters in its command: `train.py ... optimizer.lr=1e-4`."""
    command = view.sections[0].keys.get("command")
    lines = command.splitlines() if isinstance(command, str) else []
    live = " ".join(line.partition("#")[0] for line in lines)
    return {key: value.strip("\"'\\") for key, value in _OVERRIDE.findall(live)}


def find_block(view: View) -> Block:
    anchor = view.anchor
    keys = [key for key in view.layout.name_keys if key in anchor.keys]
    if len(keys) > 1:
        raise ValueError(f"The optimizer is ambiguous: the config has both {' and '.join(keys)}. Remove one.")
    path: KeyPath = (*anchor.path, *keys)
    block = readable(anchor.keys[keys[0]] if keys else anchor.mapping, path)
    if isinstance(block, list):
        if len(block) > 1:
            raise ValueError(f"{spell(path)} lists {len(block)} optimizers. Keep one.")
        block, path = block[0], (*path, 0)
    if isinstance(block, str):
        return Block(block, {}, path, {})
    if not isinstance(block, dict):
        raise ValueError(f"{spell(path)} must be a mapping with the optimizer's name, not {block!r}.")
    if "name" in block:
        settings = block | _launcher_overrides(view)
        return Block(settings.pop("name"), settings, path, block)
    if len(block) == 1:
        [(name, settings)] = block.items()
        if settings is None or isinstance(settings, dict):
            return Block(name, dict(settings or {}), (*path, name), settings or {})
    raise ValueError(
        f"{spell(path)} does not name one optimizer: its keys are {', '.join(block)}. "
        "Add a line such as `name: decoupled_adamw`."
    )


def _pattern(value: Any, field: str) -> str:
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise ValueError(f"{field} must be a regular expression over parameter names, not {value!r}.")
    try:
        return re.compile(str(value)).pattern
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{field} {value!r} is not a regular expression: {error}.") from None


def _as_list(value: Any) -> list[Any]:
    return [] if is_blank(value) else value if isinstance(value, list) else [value]


def _read_group(entry: Any, choice: Choice) -> GroupPattern:
    if not isinstance(entry, dict) or "param_str_match" not in entry:
        raise ValueError(f"Each entry of param_groups needs a param_str_match, which {entry!r} lacks.")
    overrides = dict(entry)
    pattern = _pattern(overrides.pop("param_str_match"), "param_str_match")
    options = own_options(choice.name, choice.recipe, overrides, extra=choice.recipe.rule._options)
    return GroupPattern(pattern, parse_options(choice.recipe.rule, options))


def read_block(block: Block, dialect: str) -> tuple[Choice, tuple[GroupPattern, ...], tuple[str, ...]]:
    """The choice of rule, its `param_groups` and its `disable_grad` patterns."""
    if not isinstance(block.name, str):
        raise ValueError(f"{spell((*block.path, 'name'))} must name an optimizer, not {block.name!r}.")
    options = dict(block.settings)
    groups, frozen = _as_list(options.pop("param_groups", None)), _as_list(options.pop("disable_grad", None))
    choice = choose(block.name, dialect, options)
    return (
        choice,
        tuple(_read_group(entry, choice) for entry in groups),
        tuple(_pattern(entry, "disable_grad") for entry in frozen),
    )
