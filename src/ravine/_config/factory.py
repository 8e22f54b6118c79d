"""Builds optimizers from names and from configs."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ravine._config.arguments import parse_arguments
from ravine._config.choices import Choice, choose
from ravine._config.documents import ConfigSource
from ravine._config.grouping import decay_groups, part_groups, pattern_groups, route, trainer_groups
from ravine._config.layouts import LAYOUTS
from ravine._config.lookup import find_recipe
from ravine._config.multipliers import raise_small_lrs
from ravine._config.reading import TrainingConfig, read_config
from ravine._config.recipes import instantiate, rule_defaults
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.options import NON_NEGATIVE, parse_flag

Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


def announce(notices: Iterable[Warning]) -> None:
    # One fixed source line, so that Python shows each text once however many optimizers are built.
    for notice in notices:
        warnings.warn(notice, stacklevel=1)


def _require_module(params: Parameters, need: str) -> nn.Module:
    if not isinstance(params, nn.Module):
        raise TypeError(f"{need} needs the model itself, not its parameters: pass the torch.nn.Module.")
    return params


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


def build(choice: Choice, params: Parameters, groups: list[dict[str, Any]] | None = None) -> RuleOptimizer:
    """`groups`, if given, divide the parameters of the module `params`."""
    choice, params = _raise_small_group_lrs(choice, params)
    rule = choice.recipe.rule
    optimizer = instantiate(rule, route(rule, params, groups), choice.options)
    announce(choice.notices)
    return optimizer


def create(
    name: str, params: Parameters, *, dialect: str | None = None, no_decay: bool = False, **options: Any
) -> RuleOptimizer:
    """Build an optimizer by name.

        optimizer = ravine.create("lion8bit", model, lr=1e-4, weight_decay=0.1, no_decay=True)

    Args:
        name: one of `ravine.names(dialect)`. Case, `_` and `-` do not matter, and a suffix (`8bit`, `4bit`)
            picks the state format.
        params: a module, parameters, named parameters or groups.
        dialect: whose meaning of the name and the options to use: "ai-toolkit", "kohya", "transformers",
            "llm-foundry" or "opennmt".
        no_decay: put a module's biases, norms and other vectors in a second group, without weight decay.
        options: the rule's arguments. Numbers may be text, such as "1e-4".
    """
    choice = choose(name, dialect, options)
    if parse_flag("no_decay", no_decay):
        return build(choice, params, decay_groups(_require_module(params, "no_decay")))
    return build(choice, params)


def get_optimizer(
    params: Parameters,
    optimizer_type: str = "adam",
    learning_rate: float = 1e-6,
    optimizer_params: Mapping[str, Any] | None = None,
) -> RuleOptimizer:
    """Replaces ai-toolkit's function of this name, with the same names and defaults.

    For Prodigy and D-Adaptation a learning rate below 0.1 is replaced by 1.0, with a warning.
    """
    given = dict(optimizer_params) if isinstance(optimizer_params, Mapping) else optimizer_params
    options = parse_arguments(given, "optimizer_params")
    if "lr" in options:
        raise TypeError("Pass the lr as learning_rate, not in optimizer_params.")
    if "lr" in rule_defaults(find_recipe(optimizer_type, "ai-toolkit").rule):
        options["lr"] = learning_rate
    return build(choose(optimizer_type, "ai-toolkit", options), params)


def _config_groups(
    config: TrainingConfig, params: Parameters
) -> tuple[list[dict[str, Any]] | None, list[str]]:
    """The groups that the config asks for, if any, and what to say about those that it cannot have."""
    if config.groups:
        groups = pattern_groups(_require_module(params, "param_groups"), config.groups)
        empty = [
            each.pattern for each, group in zip(config.groups, groups[1:], strict=True) if not group["params"]
        ]
        return groups, [f"param_str_match {pattern!r} takes no parameter." for pattern in empty]
    if LAYOUTS[config.dialect].no_decay and (
        isinstance(params, nn.Module) or config.options.get("weight_decay")
    ):
        return trainer_groups(_require_module(params, "Sparing biases and norms from decay")), []
    if not config.part_lrs:
        return None, []
    parts = part_groups(params, config.part_lrs) if isinstance(params, nn.Module) else None
    if parts or {rate for rates in config.part_lrs.values() for rate in rates} <= {0, config.options["lr"]}:
        return parts or None, []
    return None, [
        "The config has different rates for unet_lr, text_encoder_lr and the rest, but no parameter's name "
        f"shows a UNet or a text encoder. All get lr={config.options['lr']:g}."
    ]


def from_config(config: ConfigSource, model: Parameters, *, dialect: str | None = None) -> RuleOptimizer:
    """Build the optimizer that a whole training config describes.

    Schedules and clipping that the tool's training loop applies are left to your loop. Nothing in the
    config is evaluated or imported.

    Args:
        config: the path of a YAML, TOML or JSON file, or a mapping (an OmegaConf one too).
        model: the module to train; or parameters, if the config picks none by name.
        dialect: the tool that the config was written for, as in `create`. By default the keys tell.
    """
    found = read_config(config, dialect)
    groups, remarks = _config_groups(found, model)
    frozen: list[Tensor] = []
    for pattern in found.frozen:
        named = _require_module(model, "disable_grad").named_parameters()
        matches = [param for name, param in named if re.search(pattern, name)]
        frozen += matches
        remarks += [] if matches else [f"disable_grad {pattern!r} matches no parameter."]
    optimizer = instantiate(found.rule, route(found.rule, model, groups), found.options)
    # Last, so that a refused config leaves the model as it was.
    for param in frozen:
        param.requires_grad_(False)
    announce([*found.notices, *map(UserWarning, remarks)])
    return optimizer
