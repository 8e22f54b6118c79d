"""Builds optimizers from names."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ravine._config.choices import Choice, choose, group_options, raise_small_lrs
from ravine._config.grouping import (
    Group,
    GroupPattern,
    decay_groups,
    depths_from_output,
    first_match,
    is_lora_b,
    parse_pattern,
    refine,
    require_module,
    route,
)
from ravine._config.recipes import instantiate, settled
from ravine._config.tools import names_of, pointing_to_dialects
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.left_out import LeftOutWatch
from ravine._optimizer.options import NON_NEGATIVE, POSITIVE, Range, optional, parse_flag
from ravine._optimizer.settings import params_of

Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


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
        group | {"lr": lr} if "lr" in group else group for group, lr in zip(groups, rates, strict=True)
    ]


def build(choice: Choice, params: Parameters, groups: list[Group] | None = None) -> RuleOptimizer:
    """`groups`, if given, divide the parameters of the module `params`."""
    choice, params = _raise_small_group_lrs(choice, params)
    rule = choice.recipe.rule
    optimizer = instantiate(rule, route(rule, params, groups, choice.options), choice.options)
    if isinstance(params, nn.Module):
        if rule._route:
            optimizer._note_routing(params, groups)
        own = set(params_of(optimizer))
        on_purpose = (
            name for name, each in params.named_parameters() if each.requires_grad and each not in own
        )
        optimizer._left_out = LeftOutWatch(params, on_purpose)
    announce(choice.notices)
    return optimizer


def _patterns(groups: Any, choice: Choice, model: nn.Module) -> list[GroupPattern]:
    if not isinstance(groups, Mapping) or not all(isinstance(each, Mapping) for each in groups.values()):
        raise TypeError("groups maps name patterns to options, as in groups={'head': {'lr': 1e-3}}.")
    patterns = [
        GroupPattern(parse_pattern("A key of groups", key), group_options(choice, options))
        for key, options in groups.items()
    ]
    names = [name for name, _ in model.named_parameters()]
    matched = {first_match(patterns, name) for name in names}
    for index, (pattern, _) in enumerate(patterns):
        if index not in matched:
            raise ValueError(
                f"The pattern {pattern!r} in groups takes no parameter: it matches none, or only those of an "
                f"earlier pattern. The model's parameters are named like {', '.join(names[:1] + names[-1:])}."
            )
    return patterns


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
    patterns = _patterns({} if patterns is None else patterns, choice, model)
    depths = depths_from_output(model) if decay else {}
    if ratio and not any(is_lora_b(name) for name, _ in model.named_parameters()):
        raise ValueError(
            "loraplus_lr_ratio finds no parameter named like lora_B, lora_b or lora_up. Add the adapters to "
            "the model first, or name their second factors in groups=."
        )
    values = settled(rule, choice.options)

    def changes(name: str, group: Group) -> Group:
        index = first_match(patterns, name)
        own = {} if index is None else dict(patterns[index].options)
        factor = (decay ** depths[name] if decay else 1) * (ratio if ratio and is_lora_b(name) else 1)
        if factor != 1:
            adamw_lr = None if (group | own).get("use_muon", True) else values["adamw_lr"]
            own["lr"] = own.get("lr", values["lr"] if adamw_lr is None else adamw_lr) * factor
        return own

    return refine(route(rule, model, base, choice.options), model, changes)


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
        dialect: The tool whose meaning of the name and the options to use, such as "kohya".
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
    divided = decay_groups(require_module(params, "no_decay")) if parse_flag("no_decay", no_decay) else None
    if groups is not None or decay or ratio:
        model = require_module(params, "Each of groups, layer_decay and loraplus_lr_ratio")
        divided = _by_name(
            choice, model, divided or [{"params": list(model.parameters())}], groups, decay, ratio
        )
    return build(choice, params, divided)
