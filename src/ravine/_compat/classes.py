"""A class for each name, for the trainers that take a class path: `ravine.AdamW8bit`, `ravine.lion`."""

import functools
from typing import Any

from ravine._compat.building import started
from ravine._compat.kohya.config import Kohya
from ravine._config.choices import choose
from ravine._config.factory import initialise, subclass_for
from ravine._config.names import find_recipe
from ravine._config.recipes import Dialect
from ravine._optimizer.optimizer import RuleOptimizer

# After ravine's names, kohya's, such as SGDNesterov.
_NAMES = Dialect({name: recipe for name, recipe in Kohya.names.recipes.items() if "." not in name})


def class_named(class_name: str, name: str, module: str) -> type[RuleOptimizer]:
    def initialise_by_name(optimizer: RuleOptimizer, stated: dict[str, Any]) -> None:
        params = stated.pop("params")
        choice = choose(name, _NAMES, stated)
        started(initialise(optimizer, choice, params), choice.doctor, params)

    return subclass_for(find_recipe(name, _NAMES), class_name, module, initialise_by_name)


@functools.cache
def attribute(name: str) -> Any:
    """What `ravine.<name>` is, if it is not defined there."""
    if name == "LightningCallback":
        from ravine._compat.lightning.adapter import LightningCallback

        return LightningCallback
    if name == "AxolotlPlugin":
        from ravine._compat.axolotl.adapter import AxolotlPlugin

        return AxolotlPlugin
    try:
        if name.startswith("_"):
            raise ValueError("")
        return class_named(name, f"ravine.{name}", "ravine")
    except ValueError as error:
        raise AttributeError(f"module 'ravine' has no attribute {name!r}. {error}".strip()) from None
