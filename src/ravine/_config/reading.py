"""Reads a whole training config into a plain record. Nothing here needs a model."""

import difflib
import re
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ravine._config.arguments import parse_arguments
from ravine._config.blocks import GroupPattern, find_block, read_block
from ravine._config.choices import Choice, choose
from ravine._config.detection import NO_SETTINGS, detect_dialect
from ravine._config.documents import ConfigSource, load_document
from ravine._config.layouts import LAYOUTS, OptionKey
from ravine._config.lookup import find_recipe, fold, parse_dialect
from ravine._config.multipliers import raise_small_lrs
from ravine._config.recipes import instantiate, rule_defaults
from ravine._config.run_plan import RUN_PLAN_READERS, RunPlan
from ravine._config.sections import Section, View, anchor_sections, list_sections, named_sections
from ravine._config.tree import KeyPath, same
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.options import NON_NEGATIVE, parse_flag

# Options that people write beside the optimizer's name, where their tool never looks.
_OFTEN_MISPLACED = ("weight_decay", "betas", "eps", "momentum", "state_format", "d_coef")
_MOST_SECTIONS = 32


@dataclass(frozen=True)
class TrainingConfig:
    dialect: str
    # As the config spells it.
    name: str
    rule: type[RuleOptimizer]
    # The name's recipe with what the config states, parsed.
    options: dict[str, Any]
    groups: tuple[GroupPattern, ...] = ()
    frozen: tuple[str, ...] = ()
    # For diffusion models: the rates of "text_encoder", "unet" and "other". `options` has the UNet's.
    part_lrs: dict[str, tuple[float, ...]] = field(default_factory=dict)
    notices: tuple[Warning, ...] = field(default=(), compare=False)
    run: RunPlan = field(default_factory=RunPlan, compare=False)
    document: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    path: KeyPath = field(default=(), compare=False)
    section: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def values(self) -> dict[str, Any]:
        """Every option as the rule's constructor settles it. Raises if the constructor would."""
        with warnings.catch_warnings(action="ignore"):
            optimizer = instantiate(self.rule, [{"params": []}], self.options)
        return {**rule_defaults(self.rule), **self.options, **optimizer.defaults}


def _read_name(view: View) -> str:
    layout = view.layout
    name_keys = [key for key in layout.name_keys if key in view.overrides] or layout.name_keys
    stated = [(key, view.get(key)) for key in name_keys]
    for flag, name in layout.name_flags.items():
        if parse_flag(flag, view.get(flag) or False):
            stated.append((flag, name))
    stated = [(key, name) for key, name in stated if name is not None]
    for key, name in stated:
        if not isinstance(name, str):
            raise ValueError(f"{key} must be the name of an optimizer, not {name!r}.")
        if fold(name) != fold(stated[0][1]):
            raise ValueError(
                f"The optimizer is ambiguous: {stated[0][0]} says {stated[0][1]!r} "
                f"but {key} says {name!r}. Remove one."
            )
    return stated[0][1] if stated else layout.default_name


def _check_spelling(view: View, dialect: str) -> list[Warning]:
    """The tools skip keys that they do not know, and then train with a default that nobody chose."""
    layout, keys = view.layout, view.anchor.keys
    for other, each in LAYOUTS.items():
        if each.args_key in keys and each.args_key != layout.args_key:
            remedy = f"Rename it to {layout.args_key}" if layout.args_key else "Remove it"
            raise ValueError(f"{each.args_key} is a key of {other}, but this is read as {dialect}. {remedy}.")
    for key in filter(None, (layout.lr_key, layout.args_key, layout.name_keys[0])):
        if view.get(key, headings=True) is None:
            synonyms = {"lr", "learning_rate"} if key == layout.lr_key else set()
            others = [
                each for each in keys if each not in layout.name_keys and not re.search(r"_te\d?$", each)
            ]
            if near := [*(synonyms & keys.keys()), *difflib.get_close_matches(key, others, n=1, cutoff=0.88)]:
                raise ValueError(f"The config has {near[0]!r} but no {key!r}, which is what {dialect} reads.")
    remedy = f" Put it in {layout.args_key}." if layout.args_key else ""
    return [
        UserWarning(f"{key} has no effect at {view.anchor.label}, in {dialect} or here.{remedy}")
        for key in _OFTEN_MISPLACED
        if key in keys and key not in layout.option_keys
    ]


def stated_options(view: View, name: str, dialect: str) -> dict[str, Any]:
    """The options that the config gives this rule, from its own keys and from its argument string."""
    layout = view.layout
    known = rule_defaults(find_recipe(name, dialect).rule)
    options = {}
    keys = {layout.lr_key: OptionKey("lr", "lr"), **layout.option_keys, **layout.schedule_keys}
    for key, first in keys.items():
        target = first if first.needs in known else first.otherwise
        # Lion has Adam's betas and yet no eps.
        applies = target and target.needs in known and (target.option in known or "beta" in target.option)
        if target and applies and (value := view.get(key)) is not None:
            options[target.option] = target.convert(key, value)
    if not layout.args_key:
        return options
    arguments = parse_arguments(view.get(layout.args_key, headings=True), layout.args_key)
    for option in arguments.keys() & options.keys() & {"lr", "weight_decay"}:
        if not (same(options[option], arguments[option]) or same(options[option], 0)):
            raise ValueError(
                f"{option} is ambiguous: the config says {options[option]!r} "
                f"but its {layout.args_key} says {arguments[option]!r}. Remove one."
            )
    return options | arguments


def _read_part_lrs(view: View) -> dict[str, tuple[float, ...]]:
    parts: dict[str, tuple[float, ...]] = {}
    for part, keys in view.layout.part_lr_keys.items():
        stated = [(key, view.get(key)) for key in keys if view.get(key) is not None]
        rates = [
            NON_NEGATIVE(key, each)
            for key, value in stated
            for each in (value if isinstance(value, list) else [value])
        ]
        if rates:
            parts[part] = tuple(dict.fromkeys(rates))
    # kohya's GUI saves a 0 for both rates when they were left alone.
    return {} if "unet" in parts and not any(map(any, parts.values())) else parts


def _read_flat(view: View, dialect: str) -> TrainingConfig:
    """For the tools that keep the name, the lr and the other options under separate keys."""
    misplaced = _check_spelling(view, dialect)
    name = _read_name(view)
    options = stated_options(view, name, dialect)
    if "lr" in rule_defaults(find_recipe(name, dialect).rule):
        options.setdefault("lr", view.layout.default_lr)
    parts = _read_part_lrs(view) if "lr" in options else {}
    if parts:
        other = NON_NEGATIVE(view.layout.lr_key, options["lr"])
        parts = {"text_encoder": (other,), "unet": (other,), "other": (other,)} | parts
        options["lr"] = parts["unet"][0] or max(parts["text_encoder"])
    choice = choose(name, dialect, options)
    if "lr" not in choice.options:
        parts = {}
    choice, raised = raise_small_lrs(choice, [rate for rates in parts.values() for rate in rates])
    rates = iter(raised)
    parts = {part: tuple(dict.fromkeys(next(rates) for _ in old)) for part, old in parts.items()}
    return replace(_record(dialect, choice), part_lrs=parts, notices=(*choice.notices, *misplaced))


def _record(dialect: str, choice: Choice) -> TrainingConfig:
    return TrainingConfig(dialect, choice.name, choice.recipe.rule, choice.options, notices=choice.notices)


def _read_section(view: View, dialect: str) -> TrainingConfig:
    if view.layout.one_block:
        block = find_block(view)
        choice, groups, frozen = read_block(block, dialect)
        config = replace(_record(dialect, choice), groups=groups, frozen=frozen)
        path, section = block.path, block.section
    else:
        config, path, section = _read_flat(view, dialect), view.anchor.path, view.anchor.mapping
    run = RUN_PLAN_READERS[dialect](view)
    return replace(config, run=run, document=view.sections[0].mapping, path=path, section=section)


def _checked_anchors(sections: list[Section], dialect: str) -> list[Section]:
    naming = [each for each, layout in LAYOUTS.items() if named_sections(sections, layout)]
    if naming and dialect not in naming:
        raise ValueError(
            f"The config names its optimizer as {' or '.join(naming)} does, not as {dialect} does. "
            "Change dialect=, or leave it out."
        )
    anchors = anchor_sections(sections, LAYOUTS[dialect])
    if not anchors:
        raise ValueError(f"{NO_SETTINGS} It was read as {dialect}.")
    if len(anchors) > _MOST_SECTIONS:
        raise ValueError(f"The config sets up {len(anchors)} optimizers. Pass only the part that you mean.")
    return anchors


def read_config(source: ConfigSource, dialect: str | None = None) -> TrainingConfig:
    """The optimizer that a config asks for, and what it says about the run. Emits no warning."""
    dialect = None if dialect is None else parse_dialect(dialect)
    sections = list(list_sections(load_document(source)))
    dialect = dialect or detect_dialect(sections)
    layout = LAYOUTS[dialect]
    anchors = _checked_anchors(sections, dialect)
    first = _read_section(View(anchors[0], sections, layout), dialect)
    for anchor in anchors[1:]:
        if anchor.keys != anchors[0].keys and _read_section(View(anchor, sections, layout), dialect) != first:
            raise ValueError(
                f"The config is ambiguous: {anchors[0].label} and {anchor.label} set up different "
                "optimizers. Pass only the part that you mean."
            )
    return first
