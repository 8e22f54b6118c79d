"""ai-toolkit's `get_optimizer`, and the methods that its trainer calls on the result."""

import functools
import random
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ravine._compat.ai_toolkit.config import AiToolkit
from ravine._compat.building import build_for_config
from ravine._compat.patching import wrapping
from ravine._config.arguments import parse_arguments
from ravine._config.choices import choose
from ravine._config.dialects import pointing_to_dialects
from ravine._config.factory import Parameters
from ravine._config.names import find_recipe, is_ravines
from ravine._config.recipes import rule_defaults
from ravine._optimizer.optimizer import RuleOptimizer
from ravine._optimizer.options import Range, parse_flag
from ravine._optimizer.settings import params_of

_SHARE = Range(0, 1, "(]")


class _Swapping:
    """Trains a random share of the parameters at a time, so that the rest need no gradient."""

    def __init__(self, optimizer: RuleOptimizer, share: float) -> None:
        self._optimizer, self._share = optimizer, share

    def enable(self, paramiter_swapping_factor: float | None = None) -> None:
        if paramiter_swapping_factor is not None:
            self._share = _SHARE("paramiter_swapping_factor", paramiter_swapping_factor)
        self.swap()

    def swap(self) -> None:
        params = params_of(self._optimizer)
        room = self._share * sum(param.numel() for param in params)
        for index, param in enumerate(random.sample(params, len(params))):
            room -= param.numel()
            # At least one, or there would be nothing to train.
            param.requires_grad_(room >= 0 or not index).grad = None


def get_optimizer(
    params: Parameters,
    optimizer_type: str = "adam",
    learning_rate: float = 1e-6,
    optimizer_params: Mapping[str, Any] | None = None,
) -> RuleOptimizer:
    """A replacement for ai-toolkit's function of this name, with the same optimizer names and defaults.

    Args:
        params: A module, parameters or groups.
        optimizer_type: One of `ravine.names("ai-toolkit")`.
        learning_rate: For Prodigy and D-Adaptation, a value below 0.1 is replaced by 1.0, with a warning.
        optimizer_params: The optimizer's other arguments.

    Example:
        >>> optimizer = ravine.get_optimizer(torch.nn.Linear(64, 96).parameters(), "adamw8bit", 1e-4)
        >>> optimizer.defaults["eps"]
        1e-06
    """
    given = dict(optimizer_params) if isinstance(optimizer_params, Mapping) else optimizer_params
    options = parse_arguments(given, "optimizer_params")
    if "lr" in options:
        raise TypeError("Pass the lr as learning_rate, not in optimizer_params.")
    share = _SHARE("paramiter_swapping_factor", options.pop("paramiter_swapping_factor", 0.1))
    swaps = parse_flag("do_paramiter_swapping", options.pop("do_paramiter_swapping", False))
    with pointing_to_dialects():
        if "lr" in rule_defaults(find_recipe(optimizer_type, AiToolkit.names).rule):
            options["lr"] = learning_rate
    optimizer = build_for_config(choose(optimizer_type, AiToolkit.names, options), params)
    swapping = _Swapping(weakref.proxy(optimizer), share)
    # ai-toolkit logs the first of `get_learning_rates()`.
    vars(optimizer).update(
        get_learning_rates=functools.partial(type(optimizer).effective_lr, weakref.proxy(optimizer)),
        enable_paramiter_swapping=swapping.enable,
        swap_paramiters=swapping.swap,
    )
    if swaps:
        swapping.enable()
    return optimizer


def patch_get_optimizer(module: ModuleType) -> None:
    if not hasattr(module, "get_optimizer"):  # `toolkit` may be anybody's package.
        return

    @wrapping(module, "get_optimizer")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        name = args[1] if len(args) > 1 else kwargs.get("optimizer_type")
        return (get_optimizer if is_ravines(name) else original)(*args, **kwargs)
