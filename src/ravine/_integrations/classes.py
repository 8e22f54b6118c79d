"""A class for each name, for the trainers that take a class path: `ravine.AdamW8bit`, `ravine.lion`."""

import functools
import inspect
from typing import Any

from ravine._config.choices import choose
from ravine._config.factory import announce
from ravine._config.names import find_recipe
from ravine._config.recipes import Dialect
from ravine._config.tools import TOOLS
from ravine._integrations.building import started
from ravine._optimizer.base import RuleOptimizer

# After ravine's own names, kohya's, such as SGDNesterov.
_NAMES = Dialect({name: each for name, each in TOOLS["kohya"].names.recipes.items() if "." not in name})
_DOCTOR = inspect.Parameter("doctor", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool | str)


def class_named(class_name: str, name: str, module: str) -> type[RuleOptimizer]:
    """A subclass of the name's rule, with the name's defaults and the option `doctor`."""
    recipe = find_recipe(name, _NAMES)
    signature = inspect.signature(recipe.rule.__init__)
    parameters = [
        each.replace(default=recipe.options.get(each.name, each.default))
        for each in signature.parameters.values()
    ]

    def __init__(self: RuleOptimizer, params: Any, *args: Any, **options: Any) -> None:
        by_place = signature.bind_partial(self, params, *args).arguments
        choice = choose(name, _NAMES, dict(list(by_place.items())[2:], **options))
        recipe.rule.__init__(self, params, **choice.options)
        announce(choice.notices)
        started(self, choice.doctor, params)

    __init__.__signature__ = signature.replace(parameters=[*parameters, _DOCTOR])  # type: ignore[attr-defined]
    __init__.__annotations__ = {**recipe.rule.__init__.__annotations__, "doctor": _DOCTOR.annotation}
    members = {"__init__": __init__, "__module__": module, "__doc__": recipe.rule.__doc__}
    return type(class_name, (recipe.rule,), members)


@functools.cache
def attribute(name: str) -> Any:
    """What `ravine.<name>` is, if it is not defined there."""
    if name == "LightningCallback":
        from ravine._integrations.lightning import LightningCallback

        return LightningCallback
    if name == "AxolotlPlugin":
        from ravine._integrations.axolotl import AxolotlPlugin

        return AxolotlPlugin
    try:
        if name.startswith("_"):
            raise ValueError("")
        return class_named(name, f"ravine.{name}", "ravine")
    except ValueError as error:
        raise AttributeError(f"module 'ravine' has no attribute {name!r}. {error}".strip()) from None
