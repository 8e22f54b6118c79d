"""Tells which tool a training config was written for, and has that tool read it."""

import re
from collections.abc import Callable
from dataclasses import replace

from ravine._config.block import BlockTool
from ravine._config.dialects import TOOLS, find_tool, pointing_to_dialects
from ravine._config.documents import ConfigSource, load_document
from ravine._config.flat import FlatTool
from ravine._config.names import spelling
from ravine._config.sections import Section, list_sections
from ravine._config.tool import Tool, TrainingConfig
from ravine._optimizer.options import brief_errors

_MOST_SECTIONS = 32
# A few stray keys of another tool do not outweigh this many times as many of the right one.
_CLEAR_LEAD = 3
# A config whose keys all look like this is a part of a larger one, and shows nothing of any other tool.
_ABOUT_TRAINING = re.compile(
    r"optim|(?:^|_)(?:lr|eps|wd|betas?)(?:\d|_|$)|learning_rate|adam|decay|momentum|grad|warmup|sched|steps|epoch|batch"
)
# Keys of files that have much in common with a tool's configs, and mean something else.
_NOT_OURS = {
    "log_history": "the state that Trainer saves with a checkpoint",
    "pipe_parallel_size": "a config of GPT-NeoX",
    "optim_wrapper": "a config of MMEngine",
    "actor_rollout_ref": "a config of verl",
}
_NO_SETTINGS = "Found no optimizer settings in this config"


def _narrow(tools: list[Tool], keep: Callable[[Tool], object]) -> list[Tool]:
    return [each for each in tools if keep(each)] or tools


def _stated_names(tool: Tool, sections: list[Section]) -> list[str]:
    return [str(name) for each in sections if (name := tool.stated_name(each)) is not None]


def _is_fragment(tool: Tool, anchors: list[Section], sections: list[Section]) -> bool:
    """Whether nothing stands outside the optimizer's settings but keys about training."""
    blocks = {(*each.path, key) for each in anchors for key in tool.name_keys if isinstance(tool, BlockTool)}
    return all(
        isinstance(value, dict) or _ABOUT_TRAINING.search(key)
        for each in sections
        if not any(each.path[: len(block)] == block for block in blocks)
        for key, value in each.keys.items()
    )


def _is_shown(tool: Tool, sections: list[Section], keys: set[str]) -> bool:
    """Whether the config gives a positive sign of this tool."""
    anchors = tool.anchors(sections)[:_MOST_SECTIONS]
    if not anchors or (tool.needs_one_of and tool.needs_one_of.isdisjoint(keys)):
        return False
    if tool.marks & keys or any(map(tool.owns, anchors)):
        return True
    if _stated_names(tool, anchors):
        return bool(tool.hints & keys) or _is_fragment(tool, anchors, sections)
    # A block that is passed on its own, or the lr for a tool's default optimizer.
    return not isinstance(tool, FlatTool) or bool(tool.hints & keys and tool.lr_key in keys)


def _detect(sections: list[Section]) -> Tool:
    for key in _NOT_OURS.keys() & sections[0].keys.keys():
        raise ValueError(
            f"With the key {key}, this looks like {_NOT_OURS[key]}, which ravine does not read. If it is for "
            "another tool, name that with dialect=."
        )
    keys = {key for section in sections for key in section.keys}
    naming = [tool for tool in TOOLS.values() if _stated_names(tool, sections)]
    tools = [tool for tool in naming or TOOLS.values() if _is_shown(tool, sections, keys)]
    if not tools:
        has_settings = naming or keys & {"lr", "learning_rate"}
        raise ValueError(
            f"{'Cannot tell which tool this config is for' if has_settings else _NO_SETTINGS}. Pass only the "
            f"optimizer's settings, or name the tool with dialect=: {', '.join(TOOLS)}."
        )
    name_keys = {
        key
        for tool in tools
        for section in sections
        if tool.stated_name(section) is not None
        for key in section.keys.keys() & tool.name_keys
    }
    if not any(name_keys <= set(tool.name_keys) for tool in tools):
        raise _ambiguous(tools, f"it names an optimizer under {' and '.join(sorted(name_keys))}")

    signs = {tool: (tool.marks | tool.hints) & keys for tool in tools}
    most = max(map(len, signs.values()))
    tools = _narrow(tools, lambda tool: len(signs[tool]) * _CLEAR_LEAD > most)
    # Where tools share keys, the one that explains more wins, and of equals the one that the others copy.
    tools = _narrow(tools, lambda tool: not any(signs[tool] < signs[other] for other in tools))
    tools = tools[:1] if most and len({frozenset(signs[tool]) for tool in tools}) == 1 else tools
    tools = _narrow(tools, lambda tool: not isinstance(tool, FlatTool) or tool.lr_key in keys)
    stated = {tool: _stated_names(tool, sections) for tool in tools}
    tools = _narrow(tools, lambda tool: any(spelling(name, tool.names) for name in stated[tool]))
    tools = _narrow(
        tools, lambda tool: isinstance(tool, BlockTool) and tool.names.recipes.keys() & stated[tool]
    )
    if len(tools) == 1:
        return tools[0]
    if most:
        evidence = " and ".join(f"{', '.join(sorted(signs[tool]))} of {tool.name}" for tool in tools)
        raise _ambiguous(tools, f"it has the keys {evidence}")
    raise _ambiguous(
        tools, f"each reads {min(name_keys, default='it')!r} in its own way, and no other key decides"
    )


def _ambiguous(tools: list[Tool], reason: str) -> ValueError:
    remedy = " or ".join(f"dialect={tool.name!r}" for tool in tools)
    return ValueError(f"The config's dialect is ambiguous: {reason}. Pass {remedy}.")


def _named_tool(dialect: str, sections: list[Section]) -> Tool:
    """The tool that the user names, or one that is built on it if the config shows that."""
    tool = find_tool(dialect)
    naming = [each.name for each in TOOLS.values() if _stated_names(each, sections)]
    if naming and tool.name not in naming:
        raise ValueError(
            f"The config names its optimizer as {' or '.join(naming)} does, not as {tool.name} does. "
            "Change dialect=, or leave it out."
        )
    keys = {key for section in sections for key in section.keys}
    relatives = [each for each in TOOLS.values() if isinstance(each, type(tool)) and each.needs_one_of & keys]
    return max(relatives, key=lambda each: len(each.needs_one_of & keys), default=tool)


@brief_errors()
def read_config(source: ConfigSource, dialect: str | None = None) -> TrainingConfig:
    """The optimizer that a config asks for, and what it says about the run. Emits no warning."""
    sections = list(list_sections(load_document(source)))
    tool = _detect(sections) if dialect is None else _named_tool(dialect, sections)
    anchors = tool.anchors(sections)
    if not anchors:
        raise ValueError(f"{_NO_SETTINGS}, read as {tool.name}.")
    if len(anchors) > _MOST_SECTIONS:
        raise ValueError(f"The config sets up {len(anchors)} optimizers. Pass only the part that you mean.")
    with pointing_to_dialects():
        view = tool.view(anchors[0], sections)
        config = tool.read(view)
        for anchor in anchors[1:]:
            if anchor.keys != anchors[0].keys and tool.read(tool.view(anchor, sections)) != config:
                raise ValueError(
                    f"The config is ambiguous: {anchors[0].label} and {anchor.label} set up different "
                    "optimizers. Pass only the part that you mean."
                )
    trains_lora = any(not tool.lora_keys.isdisjoint(each.keys) for each in sections)
    return replace(config, run=tool.run_plan(view), trains_lora=trains_lora, document=sections[0].mapping)
