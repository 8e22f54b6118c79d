"""Optimizers for transformers' Trainer and the TRL trainers built on it."""

from typing import Any

from torch import nn

from ravine._config.choices import choose
from ravine._config.factory import build
from ravine._config.grouping import trainer_groups
from ravine._config.layouts import LAYOUTS
from ravine._config.reading import stated_options
from ravine._config.sections import View, list_sections
from ravine._optimizer.base import RuleOptimizer

_DIALECT = "transformers"


def for_trainer(name: str, model: nn.Module, args: Any, **options: Any) -> RuleOptimizer:
    """Build an optimizer for `Trainer(..., optimizers=(optimizer, None))` from its `TrainingArguments`.

    It takes `learning_rate`, `adam_beta1`, `adam_beta2`, `adam_epsilon`, `weight_decay` and `optim_args`,
    as far as the rule has such options, and spares biases and norms from decay in Trainer's own two groups.
    Trainer still schedules the lr and clips. With `optimizer_cls_and_kwargs`, by contrast, it drops the
    arguments' lr and betas and overrides the keywords' weight decay.

    Args:
        name: one of `ravine.names("transformers")`: ravine's own names and Trainer's.
        model: the model as it will be trained, so after PEFT has wrapped it.
        args: `TrainingArguments`, or a subclass such as TRL's `SFTConfig`.
        options: the rule's arguments, which override `args`.
    """
    layout = LAYOUTS[_DIALECT]
    if not isinstance(model, nn.Module):
        raise TypeError(f"for_trainer needs the model itself, not {type(model).__name__}.")
    if not hasattr(args, layout.lr_key):
        raise TypeError(f"args must be transformers' TrainingArguments, not {type(args).__name__}.")
    keys = (layout.lr_key, layout.args_key, *layout.option_keys, *layout.schedule_keys)
    sections = list(list_sections({key: getattr(args, key, None) for key in keys if key}))
    stated = stated_options(View(sections[0], sections, layout), name, _DIALECT)
    return build(choose(name, _DIALECT, stated | options), model, trainer_groups(model))
