"""From a name, as somebody typed it, to its recipe."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from ravine._config.dialects import DIALECTS
from ravine._config.names import NATIVE
from ravine._config.recipes import Dialect, Recipe, rule_defaults
from ravine._optimizer.options import suggest

_T = TypeVar("_T")

NARROW_FORMATS = ("8bit", "4bit")
_SUFFIXES = {"8bit": "8bit", "4bit": "4bit", "32bit": "fp32", "fp32": "fp32", "bf16": "bf16"}
_LONGEST_NAME = 100


def fold(name: str) -> str:
    """The form in which names are compared: case, spaces, `_`, `-` and `.` do not matter."""
    return re.sub(r"[\s_.-]", "", name).lower()


def _entry(table: Mapping[str, _T], folded: str) -> _T | None:
    return next((value for name, value in table.items() if fold(name) == folded), None)


def parse_dialect(dialect: str) -> str:
    """The dialect's name as DIALECTS spells it."""
    for name in DIALECTS:
        if fold(name) == fold(str(dialect)):
            return name
    raise ValueError(f"Unknown dialect {dialect!r}. {suggest(str(dialect), DIALECTS)}")


def dialect_table(dialect: str | None) -> Dialect:
    return NATIVE if dialect is None else DIALECTS[parse_dialect(dialect)]


def _takes_suffix(recipe: Recipe) -> bool:
    return "state_format" in rule_defaults(recipe.rule) and "state_format" not in recipe.options


def recipes(dialect: str | None = None) -> dict[str, Recipe]:
    """The dialect's names, then those of ravine's that it leaves free."""
    table = dialect_table(dialect)
    taken = {fold(name) for name in (*table.recipes, *table.lacking)}
    return {
        **table.recipes,
        **{name: each for name, each in NATIVE.recipes.items() if fold(name) not in taken},
    }


def name_families(dialect: str | None = None) -> list[list[str]]:
    """Each name, followed by those of its `8bit` and `4bit` forms that are not names in their own right."""
    known = recipes(dialect)
    taken = set(map(fold, known))
    families = []
    for name, recipe in known.items():
        suffixes = NARROW_FORMATS if _takes_suffix(recipe) and "." not in name else ()
        forms = (f"{name}_{suffix}" if "_" in name else name + suffix for suffix in suffixes)
        families.append([name, *(form for form in forms if fold(form) not in taken)])
    return families


def names(dialect: str | None = None) -> list[str]:
    """Every name that `create` takes in this dialect, the `8bit` and `4bit` forms included.

    Each is listed in one spelling: case, `_` and `-` do not matter.
    """
    return sorted((name for family in name_families(dialect) for name in family), key=fold)


def _readings(folded: str) -> Iterator[tuple[str, str | None, bool]]:
    """Each way to read a name as (stem, state format, paged), the most literal first."""
    for unpaged in dict.fromkeys([folded, folded.removeprefix("paged")]):
        yield unpaged, None, unpaged != folded
        for suffix, state_format in _SUFFIXES.items():
            if unpaged.endswith(suffix):
                yield unpaged.removesuffix(suffix), state_format, unpaged != folded


def _search(name: str, folded: str, table: Dialect) -> Recipe | None:
    for stem, state_format, paged in _readings(folded):
        if nearest := _entry(table.lacking, stem):
            raise ValueError(
                f"ravine does not have the rule that {name!r} names. The nearest is {nearest!r}."
            )
        recipe = _entry(table.recipes, stem)
        if recipe and (state_format is None or _takes_suffix(recipe)):
            recipe = recipe.using(state_format=state_format) if state_format else recipe
            return replace(recipe, paged=recipe.paged or paged)
    return None


def defines(dialect: str, name: str) -> bool:
    """Whether the tool itself has this name."""
    table = DIALECTS[dialect]
    return fold(name) in map(fold, (*table.recipes, *table.lacking))


def _unknown_name(name: str, dialect: str | None) -> ValueError:
    if owners := [each for each in DIALECTS if each != dialect and defines(each, name)]:
        remedy = " or ".join(f"dialect={owner!r}" for owner in owners)
        return ValueError(f"The optimizer name {name!r} belongs to another dialect: pass {remedy}.")
    spellings = {fold(each): each for each in names(dialect)}
    nearest = difflib.get_close_matches(fold(name.rpartition(".")[2]), spellings, n=1, cutoff=0.5)
    hint = f"Did you mean {spellings[nearest[0]]!r}? " if nearest else ""
    choices = ", ".join(each for each in recipes(dialect) if "." not in each)
    return ValueError(
        f"Unknown optimizer {name!r}. {hint}Choose from: {choices}. The suffix 8bit or 4bit picks a format."
    )


def find_recipe(name: str, dialect: str | None = None) -> Recipe:
    if not isinstance(name, str):
        raise TypeError(f"An optimizer's name is text, such as 'lion', not {type(name).__name__}.")
    table = dialect_table(dialect)
    name = name[:_LONGEST_NAME]
    folded = fold(name)
    if folded.startswith("ravine"):
        recipe = _search(name, folded.removeprefix("ravine"), NATIVE)
    else:
        by_part = (table.recipes[each] for part, each in table.patterns.items() if re.fullmatch(part, folded))
        recipe = _search(name, folded, table) or _search(name, folded, NATIVE) or next(by_part, None)
    if recipe is None:
        raise _unknown_name(name, dialect and parse_dialect(dialect))
    shared = {key: value for key, value in table.options.items() if key in rule_defaults(recipe.rule)}
    return replace(recipe, options={**shared, **recipe.options})
