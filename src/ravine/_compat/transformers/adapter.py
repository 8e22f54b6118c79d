"""transformers' Trainer, and those built on it: TRL's, Axolotl's and LLaMA-Factory's."""

import dataclasses
from types import ModuleType
from typing import Any

from torch import nn

from ravine._compat.averaging import keep_average_in_saves, set_mode
from ravine._compat.building import build_for_config, page_of, step_size, unwrapped, watch_for_left_out
from ravine._compat.patching import wrapping
from ravine._compat.transformers.config import Transformers, trainer_groups
from ravine._config.choices import Choice
from ravine._config.factory import initialise, subclass_for
from ravine._config.grouping import Group, route
from ravine._config.names import is_ravines
from ravine._config.recipes import settled
from ravine._config.sections import View, list_sections
from ravine._optimizer.optimizer import RuleOptimizer

_TOOL = Transformers()
_KEYS = (_TOOL.lr_key, "optim_args", *_TOOL.option_keys, *_TOOL.schedule_keys)


def _view(settings: dict[str, Any]) -> View:
    section = next(list_sections(settings))
    return View(section, [section])


def _choice(name: str, settings: dict[str, Any], **overrides: Any) -> Choice:
    return _TOOL.choose(_view(settings), name, **overrides)


def _settings(args: Any) -> dict[str, Any]:
    return {key: getattr(args, key, None) for key in _KEYS}


def for_trainer(name: str, model: nn.Module, args: Any, **options: Any) -> RuleOptimizer:
    """Builds an optimizer for `Trainer(..., optimizers=(optimizer, None))` from its `TrainingArguments`.

    It takes `learning_rate`, `adam_beta1`, `adam_beta2`, `adam_epsilon`, `weight_decay` and `optim_args`,
    where the optimizer has such options. As in Trainer, biases and norms get no weight decay. Trainer
    still schedules the lr and clips. Under FSDP, Trainer accepts no prebuilt optimizer: use
    `patch_trainers` there.

    Args:
        name: One of `ravine.names("transformers")`, which are ravine's own names and Trainer's.
        model: The model. Adapters that the trainer adds to it, as with `peft_config=`, are trained too.
        args: `TrainingArguments`, or a subclass such as TRL's `SFTConfig`.
        options: The optimizer's own arguments, which override `args`.

    Example:
        >>> from transformers import TrainingArguments
        >>> args = TrainingArguments("out", learning_rate=2e-5, use_cpu=True)
        >>> ravine.for_trainer("adamw8bit", torch.nn.Linear(64, 96), args).param_groups[0]["lr"]
        2e-05
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"for_trainer needs the model itself, not {type(model).__name__}.")
    if not hasattr(args, _TOOL.lr_key):
        raise TypeError(f"args must be transformers' TrainingArguments, not {type(args).__name__}.")
    choice = _choice(name, _settings(args), **options)
    optimizer = build_for_config(choice, model, trainer_groups(model))
    _follow_until_first_step(optimizer, choice.recipe.rule, model)
    keep_average_in_saves(optimizer, model)
    return optimizer


def _follow_until_first_step(optimizer: RuleOptimizer, rule: type[RuleOptimizer], model: nn.Module) -> None:
    """TRL adds adapters to the model, and freezes the rest, after it has been given the optimizer."""

    def current() -> dict[tuple[Any, ...], Group]:
        groups = route(rule, model, trainer_groups(model), optimizer.defaults)
        return {
            (*map(group.get, ("use_muon", "use_adamw")), "weight_decay" in group): group for group in groups
        }

    def members(groups: dict[tuple[Any, ...], Group]) -> list[int]:
        return [id(param) for group in groups.values() for param in group["params"]]

    kinds, known = list(current()), members(current())

    def follow(*_: Any) -> None:
        if (now := members(groups := current())) == known:
            return
        if not now:
            raise ValueError("The model that for_trainer was given has no trainable parameters any more.")
        known[:] = now
        for kind, group in zip(kinds, optimizer.param_groups, strict=False):
            group["params"][:] = groups.pop(kind, {"params": []})["params"]
        for kind, group in groups.items():
            kinds.append(kind)
            optimizer.add_param_group(group)

    def stop(*_: Any) -> None:
        while handles:
            handles.pop().remove()

    # accelerate saves and loads an optimizer as it prepares it, before Trainer makes its scheduler.
    handles = [
        optimizer.register_state_dict_pre_hook(follow),
        optimizer.register_load_state_dict_pre_hook(follow),
        optimizer.register_step_pre_hook(follow),
        optimizer.register_step_post_hook(stop),
    ]


def _settle(args: Any, name: str) -> None:
    """Checks the options, and leaves in `args` the values that the rule will use, for Trainer to group by."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    # The very object of a default shows that nobody has stated it: Adam's betas are not to reach Lion.
    stated = {key: value for key, value in _settings(args).items() if value is not defaults.get(key)}
    choice = _choice(name, stated)
    values = settled(choice.recipe.rule, choice.options)
    betas = values.get("betas", values.get("adamw_betas", ()))
    values |= dict(zip(("beta1", "beta2"), betas, strict=False))
    for key, each in _TOOL.option_keys.items():
        if key in defaults and (target := _TOOL.target_of(each, choice.recipe.rule)):
            setattr(args, key, values[target.option])
    if lr := _TOOL.stated_options(_view(stated), name).get("lr"):
        args.learning_rate = float(lr)
    args.optim = name


def patch_arguments(module: ModuleType) -> None:
    arguments = module.TrainingArguments
    arguments.__annotations__["optim"] = str  # HfArgumentParser makes a closed choice of the enum.

    @wrapping(arguments, "__post_init__")
    def _(original: Any, args: Any) -> None:
        if not is_ravines(name := args.optim):
            return original(args)  # type: ignore[no-any-return]
        args.optim = "adamw_torch"
        original(args)
        _settle(args, name)


def _class_and_keywords(args: Any, model: nn.Module | None) -> tuple[type, dict[str, Any]]:
    """Trainer and its relatives make the groups, and then call the class."""
    choice = _choice(args.optim, _settings(args))

    def initialise_from_groups(optimizer: Any, stated: dict[str, Any]) -> None:
        groups, optimizer.__class__ = list(stated.pop("params")), choice.recipe.rule
        final = _choice(args.optim, _settings(args), **stated)
        if model is not None and all(isinstance(group, dict) for group in groups):
            initialise(optimizer, final, model, groups)
        else:
            initialise(optimizer, final, groups)

    cls = subclass_for(choice.recipe, choice.recipe.rule.__name__, __name__, initialise_from_groups)
    cls.__qualname__ = "<locals>.Built"
    return cls, {"lr": choice.options["lr"]} if "lr" in choice.options else {}


def patch_trainer(module: ModuleType) -> None:
    trainer_class = module.Trainer

    class Callback(module.TrainerCallback):  # type: ignore[name-defined, misc]
        def on_train_begin(self, args: Any, *_: Any, model: nn.Module, optimizer: Any, **__: Any) -> None:
            if not unwrapped(optimizer):
                raise ValueError(
                    f"optim is {args.optim!r}, but another setting has put an optimizer in its place, such "
                    "as `optimizer` in DeepSpeed's config, optimizers=, use_muon or use_galore. Remove one."
                )
            if not args.deepspeed_plugin:  # whose optimizer holds copies of the parameters
                watch_for_left_out(optimizer, model)
            keep_average_in_saves(optimizer, model)

        def on_train_end(self, *_: Any, optimizer: Any, **__: Any) -> None:
            set_mode(optimizer, "eval")

    @wrapping(trainer_class, "get_optimizer_cls_and_kwargs")
    def _(original: Any, args: Any, model: nn.Module | None = None) -> Any:
        return _class_and_keywords(args, model) if is_ravines(args.optim) else original(args, model)

    @wrapping(trainer_class, "__init__")
    def _(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        if is_ravines(trainer.args.optim):
            trainer.add_callback(Callback())
            if doctor := _choice(trainer.args.optim, _settings(trainer.args)).doctor:
                from ravine._compat.transformers.doctor import TrainerDoctor

                trainer.add_callback(TrainerDoctor(trainer, page_of(doctor)))

    @wrapping(trainer_class, "log")
    def _(original: Any, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "learning_rate" in logs or "lr" in logs:  # The second is PPO's.
            logs.update(step_size(trainer.optimizer))
        return original(trainer, logs, *args, **kwargs)

    @wrapping(trainer_class, "save_model")
    def _(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        set_mode(trainer.optimizer, "eval")  # before FSDP gathers the weights
        return original(trainer, *args, **kwargs)
