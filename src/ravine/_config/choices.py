"""Settles a name and the user's options into a rule and its constructor's arguments."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ravine._config.names import NATIVE, find_recipe
from ravine._config.recipes import FUSED, Dialect, Recipe, parse_options, rule_defaults
from ravine._config.tree import same
from ravine._optimizer.options import brief_errors, parse_flag, suggest
from ravine._optimizer.registry import fold

_SYNONYMS = {"learning_rate": "lr", "wd": "weight_decay", "epsilon": "eps"}
_SEPARATE_BETAS = ("beta1", "beta2", "beta3")
_SMALL_MULTIPLIER = 0.1


class UnknownOptionError(TypeError, ValueError):
    """A wrong keyword to a function, and a wrong value in a config."""


@dataclass(frozen=True)
class Choice:
    name: str
    recipe: Recipe
    options: dict[str, Any]
    # What to tell the user once an optimizer is really built.
    notices: tuple[Warning, ...]
    # Whether the Doctor is to watch, or the file for its page.
    doctor: bool | str = False


def _unknown_option(key: str, name: str, recipe: Recipe) -> UnknownOptionError:
    known = rule_defaults(recipe.rule)
    owners = sorted(each for each, other in NATIVE.recipes.items() if key in rule_defaults(other.rule))
    message = f"{name} has no option {key!r}. "
    if owners:
        listed = " and ".join(filter(None, [", ".join(owners[:-1]), owners[-1]]))
        message += f"It belongs to {listed}: remove it, or choose such a rule. "
    if not known:
        return UnknownOptionError(f"{message}{name} takes no options.")
    if owners and key not in _SEPARATE_BETAS:
        return UnknownOptionError(f"{message}{name} takes: {', '.join(known)}.")
    return UnknownOptionError(message + suggest(_SYNONYMS.get(key, key), known))


def _join_betas(options: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    defaults = {**rule_defaults(recipe.rule), **recipe.options}
    target = "adamw_betas" if "adamw_betas" in defaults else "betas"
    keys = _SEPARATE_BETAS[: len(defaults.get(target, ()))]
    if not options.keys() & set(keys):
        return options
    separate = [options.get(key, default) for key, default in zip(keys, defaults[target], strict=True)]
    # Whole betas win, being the more specific request: the separate ones are a trainer's general arguments.
    return {target: separate} | {key: value for key, value in options.items() if key not in keys}


def translated_options(
    name: str, recipe: Recipe, given: Mapping[str, Any], extra: Container[str] = ()
) -> dict[str, Any]:
    """`given` under ravine's option names, each an argument of the rule or one of `extra`."""
    options: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, value in given.items():
        translate = recipe.translations.get(key)
        if not (translate or key in rule_defaults(recipe.rule) or key in extra or recipe.rule is FUSED.rule):
            raise _unknown_option(str(key), name, recipe)
        for option, setting in (translate(key, value) if translate else {key: value}).items():
            if option in options and not same(options[option], setting):
                raise ValueError(f"{sources[option]} and {key} ask for different values of {option}.")
            options[option], sources[option] = setting, key
    return options


def _check_format_against_name(name: str, recipe: Recipe, given: Mapping[str, Any]) -> None:
    named, asked = recipe.options.get("state_format"), given.get("state_format")
    has_suffix = named and re.search(r"(bit|fp32|bf16)$", fold(name))
    if has_suffix and asked is not None and fold(str(asked)) != named:
        raise ValueError(
            f"The name {name!r} asks for {named} state, but state_format is {asked!r}. Drop one of the two."
        )


def _settle_adafactor_lr(recipe: Recipe, options: dict[str, Any]) -> list[Warning]:
    if recipe.relative_step_drops_lr and parse_flag("warmup_init", options.get("warmup_init", False)):
        options["relative_step"] = True
    if not parse_flag("relative_step", options.get("relative_step", True)):
        if options.get("lr") is None:
            options["lr"] = recipe.fixed_step_lr
    elif recipe.relative_step_drops_lr and options.pop("lr", None) is not None:
        message = (
            "With relative_step, Adafactor picks its own step size and ignores the learning rates. "
            "To use them, add relative_step=False scale_parameter=False."
        )
        return [UserWarning(message)]
    return []


def parse_doctor(value: Any) -> bool | str:
    if (page := str(value).strip()).lower().endswith(".html"):
        return page
    try:
        return parse_flag("doctor", value)
    except ValueError:
        raise ValueError(f"doctor must be true, false or a file ending in .html, not {value!r}.") from None


@brief_errors()
def choose(name: str, table: Dialect, given: Mapping[str, Any]) -> Choice:
    recipe = find_recipe(name, table)
    name, given = name.strip(), dict(given)
    doctor = parse_doctor(given.pop("doctor", False))
    if table.separate_betas:
        given = _join_betas(given, recipe)
    options = {**recipe.options, **translated_options(name, recipe, given)}
    _check_format_against_name(name, recipe, given)
    notices: list[Warning] = []
    if recipe.fixed_step_lr:
        notices += _settle_adafactor_lr(recipe, options)
    if recipe.successor:
        notices.append(FutureWarning(f"The name {name!r} is deprecated. Use {recipe.successor!r}."))
    return Choice(name, recipe, parse_options(recipe.rule, options), tuple(notices), doctor)


def raise_small_lrs(choice: Choice, group_lrs: Sequence[float]) -> tuple[Choice, list[float]]:
    """The choice and the lr of each group, with 1.0 for those that were evidently meant for Adam."""
    if not choice.recipe.small_lr_means_one:
        return choice, list(group_lrs)
    # Beside a sound multiplier a small one is deliberate, and 0 freezes a group.
    raised = [1.0 if 0 < lr <= max(group_lrs) < _SMALL_MULTIPLIER else lr for lr in group_lrs]
    small = [lr for lr, new in zip(group_lrs, raised, strict=True) if lr != new]
    if choice.options.get("lr", 1.0) < _SMALL_MULTIPLIER:
        small.insert(0, choice.options["lr"])
        choice = replace(choice, options={**choice.options, "lr": 1.0})
    if small:
        notice = UserWarning(
            f"{choice.name} finds its own step size, which lr multiplies, so the learning rate {small[0]:g} "
            "is replaced by 1.0, as in ai-toolkit. Set lr to 1.0 to silence this."
        )
        choice = replace(choice, notices=(*choice.notices, notice))
    return choice, raised


def group_options(choice: Choice, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options for one parameter group, under ravine's names and parsed."""
    rule = choice.recipe.rule
    return parse_options(
        rule, translated_options(choice.name, choice.recipe, given, extra=rule._rule.parsers)
    )
