"""Builds the optimizer that a config asks for, with all that a config can switch on."""

import weakref
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn

from ravine._advice.doctor.unattended import watch
from ravine._config.choices import Choice
from ravine._config.documents import ConfigSource
from ravine._config.factory import Parameters, announce, build
from ravine._config.grouping import Group, require_module
from ravine._config.reading import read_config
from ravine._config.recipes import FUSED
from ravine._fusion.fused import FusedSteps
from ravine._optimizer.left_out import LeftOutWatch
from ravine._optimizer.optimizer import RuleOptimizer
from ravine._optimizer.options import brief_errors
from ravine._patterns import first_matches

# What was last built from a name in a config, for the logs of the trainers that do not show their optimizer.
_latest: list[weakref.ref[RuleOptimizer]] = []


def build_for_config(choice: Choice, params: Parameters, groups: list[Group] | None = None) -> RuleOptimizer:
    return started(build(choice, params, groups), choice.doctor, params)


def started(optimizer: RuleOptimizer, doctor: bool | str, params: Any) -> RuleOptimizer:
    if doctor:
        watch(optimizer, params if isinstance(params, nn.Module) else nn.Module(), page_of(doctor))
    _latest[:] = [weakref.ref(optimizer)]
    return optimizer


def page_of(doctor: bool | str) -> str | None:
    return doctor if isinstance(doctor, str) else None


def unwrapped(optimizer: Any) -> RuleOptimizer | None:
    """ravine's optimizer inside the wrappers of accelerate, Lightning and DeepSpeed."""
    while optimizer is not None and not isinstance(optimizer, RuleOptimizer | FusedSteps):
        optimizer = getattr(optimizer, "optimizer", None)
    return cast(RuleOptimizer | None, optimizer)


def watch_for_left_out(optimizer: Any, model: nn.Module) -> None:
    if (inner := unwrapped(optimizer)) and not inner._left_out:
        inner._left_out = LeftOutWatch(model)


def step_size(optimizer: Any) -> dict[str, float]:
    """For a trainer's logs. Like the lr that trainers log, it is the first group's."""
    inner = unwrapped(optimizer)
    return {"effective_lr": inner.effective_lr()[0]} if inner and inner.param_groups else {}


def latest_step_size() -> dict[str, float]:
    return step_size(_latest[0]() if _latest else None)


@brief_errors()
def from_config(config: ConfigSource, model: Parameters, *, dialect: str | None = None) -> RuleOptimizer:
    """Builds the optimizer that a trainer's config describes.

    Schedules and clipping that the trainer's loop would apply are left to your loop. Nothing in the config
    is evaluated or imported.

    Args:
        config: The path of a YAML, TOML or JSON file, or a mapping (including OmegaConf's).
        model: The module to train. Parameters will do, if the config picks none by name.
        dialect: The tool that the config was written for, as in `create`. By default its keys decide.

    Example:
        >>> config = {"optimizer_type": "Lion8bit", "learning_rate": 1e-4}  # kohya's keys
        >>> optimizer = ravine.from_config(config, torch.nn.Linear(64, 96))
        >>> type(optimizer).__name__, optimizer.defaults["state_format"]
        ('Lion', '8bit')
    """
    found = read_config(config, dialect)
    if found.rule is FUSED.rule:
        raise ValueError(
            f"The config names the class {found.values['optimizer']}, and from_config imports nothing. Build "
            "that optimizer yourself, and pass it to ravine.fuse."
        )
    groups, remarks = found.tool.groups(found, model)
    frozen: list[Tensor] = []
    for pattern in found.frozen:
        named = dict(require_module(model, "disable_grad").named_parameters())
        matches = [named[name] for name in first_matches([pattern], list(named))]
        frozen += matches
        remarks = [*remarks, *([] if matches else [f"disable_grad {pattern!r} matches no parameter."])]
    choice = replace(found.choice, options=found.options, notices=found.notices)
    optimizer = build_for_config(choice, model, groups)
    # Last, so that a refused config leaves the model as it was.
    for param in frozen:
        param.requires_grad_(False)
    announce(map(UserWarning, remarks))
    return optimizer
