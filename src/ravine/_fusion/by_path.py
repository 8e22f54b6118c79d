"""Builds another package's optimizer from the path of its class, which the user has plainly asked for."""

import contextlib
import inspect
import pkgutil
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from ravine._fusion.fused import OPTIONS, fuse
from ravine._optimizer.constructors import add_constructor, with_arguments
from ravine._optimizer.declarations import SHARED, Option, option
from ravine._optimizer.options import parse_text, suggest
from ravine._optimizer.rule import Rule


def imported(path: str) -> type[Optimizer]:
    try:
        found = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError) as error:
        remedy = "Install its package, or check the name."
        raise ValueError(f"Cannot import the optimizer {path}: {error}. {remedy}") from None
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(f"{path} is not a subclass of torch.optim.Optimizer.")
    return found


def literal(text: str) -> Any:
    """Other packages' classes take no text for a number."""
    if "," in text:
        return tuple(literal(item.strip()) for item in text.strip("()[]").split(",") if item.strip())
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _path(name: str, value: Any) -> str:
    path = parse_text(name, value).strip().strip("'\"")
    if "." not in path or not all(part.isidentifier() for part in path.split(".")):
        raise ValueError(
            f"The option optimizer must be the path of a class, such as timm.optim.AdaBelief, not {value!r}."
        )
    return path


_ARGUMENTS = {
    "optimizer": Option("", 'The import path of the class, such as "timm.optim.AdaBelief".', _path, str),
    "lr": option(None, "The learning rate, or None for the class's default.", "[0, inf)"),
    "weight_decay": option(None, "The rate of weight decay, or None for the class's default.", "[0, inf)"),
    **{name: replace(SHARED[name], help="As in `fuse`.") for name in OPTIONS},
}


class Fused(Optimizer):
    """Imports an optimizer's class, builds it and returns it fused. This is `fuse` for use in configs.

    Example:
        >>> model = torch.nn.Linear(64, 96)
        >>> optimizer = ravine.Fused(model.parameters(), "torch.optim.Rprop", etas="0.5,1.1")
        >>> optimizer.defaults["etas"]
        (0.5, 1.1)
    """

    _rule = Rule("Fused", _ARGUMENTS, (*_ARGUMENTS,)[:3], {name: x.parse for name, x in _ARGUMENTS.items()})

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        shell: Any = object.__new__(cls)
        shell.__init__(*args, **kwargs)
        return shell.built


def _initialise(shell: Any, stated: dict[str, Any]) -> None:
    params, original = stated.pop("params"), imported(path := _path("optimizer", stated.pop("optimizer", "")))
    for_fuse = {name: stated.pop(name) for name in OPTIONS if name in stated}
    options = {name: x for name, x in stated.items() if not (x is None and name in _ARGUMENTS)}
    # Many classes take any keyword, and ignore those that they do not know.
    known = {
        name
        for base in original.__mro__[: original.__mro__.index(Optimizer)]
        for name, argument in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
        if argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
    } - {"self", "params", "defaults"}
    if "weight_decay" not in known and not options.get("weight_decay"):  # Trainers pass a 0.
        options.pop("weight_decay", None)
    for name in options.keys() - known:
        raise TypeError(f"{path} has no option {name!r}. {suggest(name, known)}")
    options = {name: literal(x) if isinstance(x, str) else x for name, x in options.items()}
    shell.built = fuse(original(params, **options), **for_fuse)


add_constructor(Fused, Fused._rule, _initialise, rest="options")
Fused.__new__.__signature__ = inspect.signature(Fused.__init__)  # type: ignore[attr-defined]
Fused.__doc__ = with_arguments(
    Fused.__doc__ or "", Fused._rule, options="The class's other arguments. Numbers may be text."
)
