"""What a name stands for, and the vocabulary in which the tables of names are written."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from ravine._fusion.by_path import Fused
from ravine._optimizer.optimizer import RuleOptimizer
from ravine._optimizer.options import parse_flag
from ravine._optimizer.settings import parsed, with_given_tensors

# Turns one option of another package, by name and value, into ravine's options.
Translation = Callable[[str, Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Recipe:
    """A rule, with the defaults in which this name differs from the rule's class."""

    rule: type[RuleOptimizer]
    options: Mapping[str, Any] = field(default_factory=dict)
    translations: Mapping[str, Translation] = field(default_factory=dict)
    # The name to use instead, if this one is deprecated.
    successor: str | None = None
    # A tool's treatment of the rules whose lr is a multiplier.
    small_lr_means_one: bool = False
    # Adafactor's lr where it needs one and has none.
    fixed_step_lr: float | None = None
    # For Adafactor under the trainers that pass an lr whether or not the user has chosen one.
    relative_step_drops_lr: bool = False

    def using(self, **options: Any) -> "Recipe":
        return replace(self, options={**self.options, **options})

    def translating(self, **translations: Translation) -> "Recipe":
        return replace(self, translations={**self.translations, **translations})


@dataclass(frozen=True)
class Dialect:
    """One ecosystem's names. ravine's own names fill in those that it does not define."""

    recipes: Mapping[str, Recipe]
    # Names whose rule ravine lacks, each with the nearest name that it has.
    lacking: Mapping[str, str] = field(default_factory=dict)
    # Regular expressions for the names that the tool recognises by a part, each with a name above.
    patterns: Mapping[str, str] = field(default_factory=dict)
    # Defaults under every name, ravine's own too.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Whether `beta1`, `beta2` and `beta3` set the items of `betas`.
    separate_betas: bool = False


# It stands in the place of a rule, though it takes any option and imports the class that it builds.
FUSED = Recipe(cast(type[RuleOptimizer], Fused))


def rule_defaults(rule: type[RuleOptimizer]) -> Mapping[str, Any]:
    """Every option of a rule, with its default."""
    return rule._rule.defaults


def settled(rule: type[RuleOptimizer], options: Mapping[str, Any]) -> dict[str, Any]:
    """Every option as the rule's constructor settles it. Raises if the constructor would."""
    if rule is FUSED.rule:
        return {**rule_defaults(rule), **parse_options(rule, {"optimizer": "", **options})}
    with warnings.catch_warnings(action="ignore"):
        optimizer = cast(Any, rule)([{"params": []}], **options)
    return {**rule_defaults(rule), **options, **optimizer.defaults}


def parse_options(rule: type[RuleOptimizer], options: Mapping[str, Any]) -> dict[str, Any]:
    """The values as the rule's constructor would read them."""
    unset = {key: None for key, x in options.items() if x is None and rule_defaults(rule).get(key, 0) is None}
    given = {key: value for key, value in options.items() if key not in unset}
    return with_given_tensors(parsed(given, rule._rule.parsers), given) | unset


def renamed(new_name: str) -> Translation:
    return lambda name, value: {new_name: value}


def switch(on: Mapping[str, Any], off: Mapping[str, Any]) -> Translation:
    return lambda name, value: on if parse_flag(name, value) else off


def choice(meanings: Mapping[str, Mapping[str, Any]], remedy: str = "") -> Translation:
    """For an option of which ravine has only the listed values."""

    def translate(name: str, value: Any) -> Mapping[str, Any]:
        text = str(value).strip().lower().removesuffix(".0")
        if text not in meanings:
            raise ValueError(f"ravine has no {name}={value!r}, only {', '.join(meanings)}. {remedy}".strip())
        return meanings[text]

    return translate


def implementation_detail(name: str, value: Any) -> Mapping[str, Any]:
    """For an option that only tunes how the other package stores or computes the same rule."""
    return {}
