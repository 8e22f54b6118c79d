"""Tells from its keys which tool a config was written for."""

from collections.abc import Callable

from ravine._config.layouts import LAYOUTS
from ravine._config.lookup import defines
from ravine._config.sections import Section, anchor_sections, holds_name, is_bare_block, named_sections

# A few stray keys of another tool do not outweigh this many times as many of the right one.
_CLEAR_LEAD = 3

NO_SETTINGS = (
    "Found no optimizer settings in this config. Expected `optimizer` (ai-toolkit, llm-foundry), "
    "`optimizer_type` (kohya) or `optim` (transformers, OpenNMT-py)."
)


def _narrow(candidates: list[str], keep: Callable[[str], bool]) -> list[str]:
    return [each for each in candidates if keep(each)] or candidates


def detect_dialect(sections: list[Section]) -> str:
    keys = {key for section in sections for key in section.keys}
    marks = {dialect: sorted(layout.marks & keys) for dialect, layout in LAYOUTS.items()}
    # For each dialect, the (key, value) pairs by which it would read the config as naming an optimizer.
    naming = {
        dialect: [
            (key, section.keys[key])
            for section in named_sections(sections, layout)
            for key in layout.name_keys
            if holds_name(section, key, layout)
        ]
        for dialect, layout in LAYOUTS.items()
    }
    candidates = [dialect for dialect in LAYOUTS if naming[dialect]]
    if not candidates:
        if (is_bare_block(sections[0]) and "lr" in keys) or _names_foundry_rule(sections[0]):
            return "llm-foundry"
        candidates = [
            dialect
            for dialect, layout in LAYOUTS.items()
            if not layout.one_block and anchor_sections(sections, layout)
            if marks[dialect] or layout.lr_key in keys
        ]
    if not candidates:
        raise ValueError(NO_SETTINGS)

    name_keys = {key for pairs in naming.values() for key, _ in pairs}
    if len(name_keys) > 1 and not any(name_keys <= set(LAYOUTS[each].name_keys) for each in candidates):
        raise _ambiguous(candidates, f"it names an optimizer under {' and '.join(sorted(name_keys))}")
    most = max(len(marks[each]) for each in candidates)
    candidates = _narrow(candidates, lambda each: len(marks[each]) * _CLEAR_LEAD > most)
    candidates = _narrow(candidates, lambda each: LAYOUTS[each].lr_key in keys)
    candidates = _narrow(candidates, lambda each: any(defines(each, str(name)) for _, name in naming[each]))
    if len(candidates) == 1 and (name_keys or most):
        return candidates[0]
    if most:
        evidence = " and ".join(f"{', '.join(marks[each])} of {each}" for each in candidates)
        raise _ambiguous(candidates, f"it has the keys {evidence}")
    if not name_keys:
        raise ValueError(
            f"{NO_SETTINGS} If a tool's default optimizer is meant, name the tool with dialect=."
        )
    raise _ambiguous(candidates, f"each reads {min(name_keys)!r} in its own way, and no other key decides")


def _names_foundry_rule(section: Section) -> bool:
    return is_bare_block(section) and defines("llm-foundry", section.keys["name"])


def _ambiguous(candidates: list[str], reason: str) -> ValueError:
    remedy = " or ".join(f"dialect={each!r}" for each in candidates)
    return ValueError(f"The config's dialect is ambiguous: {reason}. Pass {remedy}.")
