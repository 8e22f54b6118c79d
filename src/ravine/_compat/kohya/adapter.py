"""kohya's sd-scripts, which decide by the optimizer's name what to log, to save and to fuse."""

from types import ModuleType
from typing import Any

from torch import Tensor

from ravine._compat.averaging import is_schedule_free
from ravine._compat.building import build_for_config, latest_step_size, unwrapped
from ravine._compat.kohya.config import Kohya
from ravine._compat.patching import wrapping
from ravine._config.arguments import parse_arguments
from ravine._config.choices import choose
from ravine._config.names import find_recipe, is_ravines
from ravine._config.recipes import FUSED, rule_defaults
from ravine._optimizer.backward import check_one_process, check_steps_alone
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.settings import params_of


def _known_as(name: str, optimizer: Any) -> str:
    """Under these names it calls eval() before it samples and saves, or logs d*lr."""
    kind = optimizer._rule.kind if isinstance(optimizer, Optimizer) else "other"
    if is_schedule_free(optimizer):
        return "ProdigyPlusScheduleFree" if kind == "prodigy" else "AdamWScheduleFree"
    return {"prodigy": "Prodigy", "dadapt_adam": "DAdaptAdam", "dadapt_lion": "DAdaptLion"}.get(kind, name)


def patch_get_optimizer(module: ModuleType) -> None:
    if not hasattr(module, "get_optimizer"):  # `library` may be anybody's package.
        return

    @wrapping(module, "get_optimizer")
    def _(original: Any, *given: Any, **named: Any) -> Any:
        args, params = (*given, *(named.get(key) for key in ("args", "trainable_params")[len(given) :]))[:2]
        name: Any = getattr(args, "ravine_optimizer_type", getattr(args, "optimizer_type", None))
        return _build(name, args, params) if is_ravines(name) else original(*given, **named)


def _build(name: str, args: Any, params: Any) -> tuple[str, str, Any]:
    if flag := next((flag for flag in Kohya.name_flags if getattr(args, flag, False)), None):
        raise ValueError(
            f"The optimizer is ambiguous: optimizer_type is {name!r}, but {flag} is set. Remove one."
        )
    stated = parse_arguments(args.optimizer_args, "optimizer_args")
    if "lr" in stated:
        raise ValueError("Pass the lr as learning_rate, not in optimizer_args.")
    takes_lr = "lr" in rule_defaults(find_recipe(name, Kohya.names).rule)
    choice = choose(name, Kohya.names, stated | ({"lr": args.learning_rate} if takes_lr else {}))
    if is_fused := getattr(args, "fused_backward_pass", False):
        if args.gradient_accumulation_steps != 1 or choice.doctor or choice.recipe.rule is FUSED.rule:
            raise ValueError(
                "fused_backward_pass uses and frees each gradient at once, so it cannot go with "
                "gradient_accumulation_steps, with the Doctor or with another package's optimizer."
            )
        check_one_process()
    optimizer = build_for_config(choice, params)
    if is_fused:
        check_steps_alone(optimizer, params_of(optimizer))
    args.ravine_optimizer_type, args.optimizer_type = name, _known_as(name, optimizer)
    _add_to_logs()
    return name, ",".join(f"{key}={value}" for key, value in stated.items()), optimizer


def _add_to_logs() -> None:
    """kohya logs through accelerate, and drops the gradient norm that its clipping works out."""
    from accelerate import Accelerator

    @wrapping(Accelerator, "clip_grad_norm_")
    def _(original: Any, accelerator: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        norm = original(accelerator, parameters, *args, **kwargs)
        # The fused pass clips one tensor at a time.
        accelerator._ravine_grad_norm = None if isinstance(parameters, Tensor) else norm
        return norm

    @wrapping(Accelerator, "log")
    def _(original: Any, accelerator: Any, values: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        norm = getattr(accelerator, "_ravine_grad_norm", None)
        added = latest_step_size() | ({} if norm is None else {"grad_norm": float(norm)})
        return original(accelerator, added | values if values else values, *args, **kwargs)


def patch_fused_pass(module: ModuleType) -> None:
    @wrapping(module, "patch_adafactor_fused")
    def _(original: Any, optimizer: Any) -> None:
        if inner := unwrapped(optimizer):
            optimizer.step_param = inner.step_parameter
        else:
            original(optimizer)
