"""ravine's own names, and how a name, as somebody typed it, leads to its recipe."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ravine import _rules  # noqa: F401
from ravine._config.recipes import FUSED, Dialect, Recipe, implementation_detail, rule_defaults, switch
from ravine._optimizer.registry import NAMED, fold, load_installed

_T = TypeVar("_T")

_QUANTIZED_FORMATS = ("8bit", "4bit")
_SUFFIXES = {"8bit": "8bit", "4bit": "4bit", "32bit": "fp32", "fp32": "fp32", "bf16": "bf16"}
_LONGEST_NAME = 100
# What configs say under a name, beyond the options of its class.
_EXTRAS: dict[str, dict[str, Any]] = {
    "adafactor": {"fixed_step_lr": 1e-3},
    "decoupled_lionw_8b": {
        "translations": {
            "quantize": switch(on={}, off={"state_format": "auto"}),
            "error_correction": switch(on={"weight_rounding": "compensated"}, off={}),
            "compress_state_dict": implementation_detail,
        }
    },
}


class _Registered(Mapping[str, Recipe]):
    """Follows the registry, which grows whenever a rule is defined."""

    def __getitem__(self, name: str) -> Recipe:
        return Recipe(*NAMED[name], **_EXTRAS.get(name, {}))

    def __iter__(self) -> Iterator[str]:
        return iter(list(NAMED))

    def __len__(self) -> int:
        return len(NAMED)


RECIPES = _Registered()
NATIVE = Dialect(RECIPES, lacking={"adabelief": "adamw", "asgd": "sgd", "lars": "lamb"})


_FUSING = Dialect({"fused": FUSED})


class UnknownNameError(ValueError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def is_ravines(name: object) -> bool:
    """Whether a config asks for ravine by this name, as in `ravine_lion` or `ravine.Lion`."""
    return isinstance(name, str) and fold(name[:_LONGEST_NAME]).startswith("ravine")


def spelling(name: str, table: Dialect) -> str | None:
    """The name as the tool spells it, if the tool has it."""
    folded = fold(name[:_LONGEST_NAME])
    return next((each for each in (*table.recipes, *table.lacking) if fold(each) == folded), None)


def _entry(table: Mapping[str, _T], folded: str) -> _T | None:
    return next((value for name, value in table.items() if fold(name) == folded), None)


def _takes_suffix(recipe: Recipe) -> bool:
    return "state_format" in rule_defaults(recipe.rule) and "state_format" not in recipe.options


def _recipes(table: Dialect) -> dict[str, Recipe]:
    """The dialect's names, then those of ravine's that it leaves free."""
    load_installed()
    return {**table.recipes, **{name: each for name, each in RECIPES.items() if not spelling(name, table)}}


def name_families(table: Dialect) -> list[list[str]]:
    """Each name, followed by those of its `8bit` and `4bit` forms that are not names in their own right."""
    known = _recipes(table)
    taken = set(map(fold, known))
    families = []
    for name, recipe in known.items():
        suffixes = _QUANTIZED_FORMATS if _takes_suffix(recipe) and "." not in name else ()
        forms = (f"{name}_{suffix}" if "_" in name else name + suffix for suffix in suffixes)
        families.append([name, *(form for form in forms if fold(form) not in taken)])
    return families


def _readings(folded: str) -> Iterator[tuple[str, str | None, bool]]:
    """Each way to read a name as (stem, state format, paged), the most literal first."""
    unpaged = folded.removeprefix("paged")
    # Some trainers know a schedule-free optimizer by the end of its name.
    reordered = "schedulefree" + unpaged.replace("schedulefree", "") if "schedulefree" in unpaged else unpaged
    for form in dict.fromkeys([folded, unpaged, reordered]):
        paged = unpaged != folded != form
        yield form, None, paged
        for suffix, state_format in _SUFFIXES.items():
            if form.endswith(suffix):
                yield form.removesuffix(suffix), state_format, paged


def _search(name: str, folded: str, table: Dialect) -> Recipe | None:
    for stem, state_format, paged in _readings(folded):
        recipe = _entry(table.recipes, stem)
        if not recipe and (nearest := _entry(table.lacking, stem)):
            raise ValueError(
                f"ravine does not have the rule that {name!r} names. The nearest is {nearest!r}."
            )
        if recipe and (state_format is None or _takes_suffix(recipe)):
            recipe = recipe.using(state_format=state_format) if state_format else recipe
            return recipe.using(offload=True) if paged and "offload" in rule_defaults(recipe.rule) else recipe
    return None


def _unknown_name(name: str, table: Dialect) -> UnknownNameError:
    spellings = {fold(each): each for family in name_families(table) for each in family}
    bare = fold(name.rpartition(".")[2]).removeprefix("ravine")
    nearest = difflib.get_close_matches(bare, spellings, n=1, cutoff=0.5)
    hint = f"Did you mean {spellings[nearest[0]]!r}? " if nearest else ""
    choices = ", ".join(each for each in _recipes(table) if "." not in each)
    return UnknownNameError(
        f"Unknown optimizer {name!r}. {hint}Choose from: {choices}. The suffix 8bit or 4bit picks a format.",
        name,
    )


def find_recipe(name: str, table: Dialect = NATIVE) -> Recipe:
    """The tool's meaning of a name comes first, unless the name starts with "ravine"."""
    if not isinstance(name, str):
        raise TypeError(f"An optimizer's name is text, such as 'lion', not {type(name).__name__}.")
    load_installed()
    name = name[:_LONGEST_NAME]
    folded = fold(name).removeprefix("ravine")
    first, second = (NATIVE, table) if is_ravines(name) else (table, NATIVE)
    by_part = (table.recipes[each] for part, each in table.patterns.items() if re.fullmatch(part, folded))
    found = (_search(name, folded, each) for each in (first, second, _FUSING))
    recipe = next(filter(None, found), None) or next(by_part, None)
    if recipe is None:
        raise _unknown_name(name, table)
    shared = {key: value for key, value in table.options.items() if key in rule_defaults(recipe.rule)}
    return replace(recipe, options={**shared, **recipe.options})
