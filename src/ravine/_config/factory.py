"""Builds optimizers from names."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ravine._config import grouping
from ravine._config.choices import Choice, choose, group_options, parse_doctor, raise_small_lrs
from ravine._config.dialects import names_of, pointing_to_dialects
from ravine._config.grouping import Group, GroupPattern, is_lora_b, parse_pattern, require_module, route
from ravine._config.recipes import FUSED, Recipe, settled
from ravine._optimizer.constructors import add_constructor
from ravine._optimizer.declarations import Option
from ravine._optimizer.left_out import LeftOutWatch
from ravine._optimizer.optimizer import RuleOptimizer
from ravine._optimizer.options import NON_NEGATIVE, POSITIVE, Range, brief_errors, optional, parse_flag
from ravine._optimizer.routing import Routing
from ravine._optimizer.settings import params_of
from ravine._patterns import first_matches

Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
_DOCTOR = Option(False, "", lambda name, value: parse_doctor(value), bool | str)


def announce(notices: Iterable[Warning]) -> None:
    # One fixed source line, so that Python shows each text once however many optimizers are built.
    for notice in notices:
        warnings.warn(notice, stacklevel=1)


def _raise_small_group_lrs(choice: Choice, params: Parameters) -> tuple[Choice, Parameters]:
    if not choice.recipe.small_lr_means_one:
        return choice, params
    if isinstance(params, nn.Module | Tensor | set):
        return raise_small_lrs(choice, [])[0], params
    groups: list[Any] = list(params)
    if not all(isinstance(group, dict) for group in groups):
        return raise_small_lrs(choice, [])[0], groups
    rates = [NON_NEGATIVE("lr", group.get("lr", choice.options.get("lr", 1.0))) for group in groups]
    choice, rates = raise_small_lrs(choice, rates)
    return choice, [
        group | {"lr": lr} if lr != group.get("lr", lr) else group
        for group, lr in zip(groups, rates, strict=True)
    ]


def initialise(optimizer: Any, choice: Choice, params: Parameters, groups: list[Group] | None = None) -> Any:
    """Runs the rule's constructor. `groups`, if given, divide the parameters of the module `params`."""
    choice, params = _raise_small_group_lrs(choice, params)
    rule: Any = choice.recipe.rule
    rule.__init__(optimizer, route(rule, params, groups, choice.options), **choice.options)
    if isinstance(params, nn.Module) and rule._rule.route and groups:
        optimizer._routing = Routing(params, [list(group["params"]) for group in groups])
    announce(choice.notices)
    return optimizer.built if rule is FUSED.rule else optimizer


def build(choice: Choice, params: Parameters, groups: list[Group] | None = None) -> RuleOptimizer:
    optimizer: RuleOptimizer = initialise(object.__new__(choice.recipe.rule), choice, params, groups)
    if isinstance(params, nn.Module):
        members = set(params_of(optimizer))
        on_purpose = (name for name, p in params.named_parameters() if p.requires_grad and p not in members)
        optimizer._left_out = LeftOutWatch(params, on_purpose)
    return optimizer


def subclass_for(
    recipe: Recipe, name: str, module: str, initialise: Callable[[Any, dict[str, Any]], None]
) -> type[RuleOptimizer]:
    """Its signature has the recipe's defaults, and the option `doctor`."""
    rule = recipe.rule._rule
    arguments = {
        key: replace(x, default=recipe.options.get(key, x.default)) for key, x in rule.arguments.items()
    }
    cls = type(name, (recipe.rule,), {"__module__": module, "__doc__": recipe.rule.__doc__})
    add_constructor(cls, replace(rule, arguments=arguments | {"doctor": _DOCTOR}), initialise)
    return cls


def _options_by_name(groups: Any, choice: Choice, model: nn.Module) -> dict[str, Group]:
    if not isinstance(groups, Mapping) or not all(isinstance(each, Mapping) for each in groups.values()):
        raise TypeError("groups maps name patterns to options, as in groups={'head': {'lr': 1e-3}}.")
    patterns = [
        GroupPattern(parse_pattern("A key of groups", key), group_options(choice, options))
        for key, options in groups.items()
    ]
    names = [name for name, _ in model.named_parameters()]
    matched = first_matches([pattern for pattern, _ in patterns], names)
    for index, (pattern, _) in enumerate(patterns):
        if index not in matched.values():
            raise ValueError(
                f"The pattern {pattern!r} in groups takes no parameter: it matches none, or only those of an "
                f"earlier pattern. The model's parameters are named like {', '.join(names[:1] + names[-1:])}."
            )
    return {name: patterns[index].options for name, index in matched.items()}


def _by_name(
    choice: Choice,
    model: nn.Module,
    base: list[Group],
    patterns: Any,
    decay: float | None,
    ratio: float | None,
) -> list[Group]:
    """Splits the groups further: a pattern sets options, and the two factors then scale the lr."""
    rule = choice.recipe.rule
    by_name = _options_by_name({} if patterns is None else patterns, choice, model)
    depths = grouping.depths_from_output(model) if decay else {}
    if ratio and not any(is_lora_b(name) for name, _ in model.named_parameters()):
        raise ValueError(
            "loraplus_lr_ratio finds no parameter named like lora_B, lora_b or lora_up. Add the adapters to "
            "the model first, or name their second factors in groups=."
        )
    values = settled(rule, choice.options)

    def changes(name: str, group: Group) -> Group:
        options = dict(by_name.get(name, {}))
        factor = (decay ** depths[name] if decay else 1) * (ratio if ratio and is_lora_b(name) else 1)
        if factor != 1:
            adamw_lr = None if (group | options).get("use_muon", True) else values["adamw_lr"]
            if isinstance(lr := options.get("lr", values["lr"] if adamw_lr is None else adamw_lr), Tensor):
                raise ValueError(
                    "layer_decay and loraplus_lr_ratio work out an lr for each group, which would not "
                    "follow a tensor. Pass lr as a number."
                )
            options["lr"] = lr * factor
        return options

    return grouping.refine(route(rule, model, base, choice.options), model, changes)


@brief_errors()
def create(
    name: str,
    params: Parameters,
    *,
    dialect: str | None = None,
    no_decay: bool = False,
    groups: Mapping[str, Mapping[str, Any]] | None = None,
    layer_decay: float | None = None,
    loraplus_lr_ratio: float | None = None,
    **options: Any,
) -> RuleOptimizer:
    """Builds an optimizer by name.

    Args:
        name: One of `ravine.names(dialect)`. Case, `_` and `-` do not matter, and a suffix such as `8bit`
            or `4bit` picks the state format.
        params: A module, parameters, named parameters or groups. The options that pick parameters by name
            need the module.
        dialect: The tool whose meaning of the name and the options to use, such as "transformers".
        no_decay: Puts biases, norms and other vectors in a second group, without weight decay.
        groups: Options for the parameters whose names match a regular expression, as in `{"^head": {"lr":
            1e-3}}`. The first match wins.
        layer_decay: Multiplies the lr by this for each block between a parameter and the output.
        loraplus_lr_ratio: Multiplies the lr of LoRA's B matrices by this (LoRA+).
        options: The optimizer's own arguments. Numbers may be text, such as "1e-4".

    Example:
        >>> model = torch.nn.Linear(64, 96)
        >>> optimizer = ravine.create("lion8bit", model, lr=1e-4, weight_decay=0.1, no_decay=True)
        >>> [(group["state_format"], group["weight_decay"]) for group in optimizer.param_groups]
        [('8bit', 0.1), ('8bit', 0.0)]
    """
    if "doctor" in options:
        raise TypeError("doctor is an option for configs. In code, use ravine.Doctor(optimizer, model).")
    with pointing_to_dialects():
        choice = choose(name, names_of(dialect), options)
    decay = optional(Range(0, 1, "(]"))("layer_decay", layer_decay)
    ratio = optional(POSITIVE)("loraplus_lr_ratio", loraplus_lr_ratio)
    spares = parse_flag("no_decay", no_decay)
    divided = grouping.decay_groups(require_module(params, "no_decay")) if spares else None
    if groups is not None or decay or ratio:
        model = require_module(params, "Each of groups, layer_decay and loraplus_lr_ratio")
        base = divided or [{"params": list(model.parameters())}]
        divided = _by_name(choice, model, base, groups, decay, ratio)
    return build(choice, params, divided)
