"""Builds another package's optimizer from the path of its class, which the user has plainly asked for."""

import contextlib
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ravine._fusion.fused import fuse
from ravine._optimizer.declarations import SHARED
from ravine._optimizer.options import Parser, optional, parse_text, suggest


def imported(path: str) -> type[Optimizer]:
    try:
        found = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import the optimizer {path}: {error}. Install its package, or check the name."
        ) from None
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


class Fused(Optimizer):
    """Imports an optimizer's class, builds it and returns it fused. This is `fuse` for use in configs.

    Args:
        params: Tensors, named tensors or groups.
        optimizer: The import path of the class, such as "timm.optim.AdaBelief".
        lr: The learning rate, or None for the class's default.
        weight_decay: The rate of weight decay, or None for the class's default.
        state_format: As in `fuse`.
        weight_rounding: As in `fuse`.
        max_grad_norm: As in `fuse`.
        backend: As in `fuse`.
        options: The class's other arguments. Numbers may be text.

    Example:
        >>> model = torch.nn.Linear(64, 96)
        >>> optimizer = ravine.Fused(model.parameters(), "torch.optim.Rprop", etas="0.5,1.1")
        >>> optimizer.defaults["etas"]
        (0.5, 1.1)
    """

    # What the code for names and configs asks of a rule.
    _route, _kind = None, "other"
    _options: ClassVar[Mapping[str, Parser]] = {}

    def __new__(
        cls,
        params: ParamsT,
        optimizer: str = "",
        lr: float | None = None,
        weight_decay: float | None = None,
        *,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        **options: Any,
    ) -> Any:
        original: Any = imported(_path("optimizer", optimizer))
        options |= {
            name: value for name, value in (("lr", lr), ("weight_decay", weight_decay)) if value is not None
        }
        # Many classes take any keyword, and ignore those that they do not know.
        known = {
            name
            for each in original.__mro__[: original.__mro__.index(Optimizer)]
            for name, argument in inspect.signature(each.__init__).parameters.items()
            if argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
        } - {"self", "params", "defaults"}
        if "weight_decay" not in known and not weight_decay:  # Trainers pass a 0.
            options.pop("weight_decay", None)
        for name in options.keys() - known:
            raise TypeError(f"{optimizer} has no option {name!r}. {suggest(name, known)}")
        built = original(
            params,
            **{name: literal(each) if isinstance(each, str) else each for name, each in options.items()},
        )
        return fuse(
            built,
            state_format=state_format,
            weight_rounding=weight_rounding,
            max_grad_norm=max_grad_norm,
            backend=backend,
        )

    def __init__(
        self,
        params: ParamsT,
        optimizer: str = "",
        lr: float | None = None,
        weight_decay: float | None = None,
        *,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        **options: Any,
    ) -> None:
        """Never runs, as `__new__` gives another class's instance. Config parsers read its signature."""

    @classmethod
    def _parsers(cls) -> dict[str, Parser]:
        shared = {
            name: each.parse for name, each in SHARED.items() if name in inspect.signature(cls).parameters
        }
        return (
            shared | {name: optional(shared[name]) for name in ("lr", "weight_decay")} | {"optimizer": _path}
        )


def _path(name: str, value: Any) -> str:
    path = parse_text(name, value).strip().strip("'\"")
    if "." not in path or not all(part.isidentifier() for part in path.split(".")):
        raise ValueError(
            f"The option optimizer must be the path of a class, such as timm.optim.AdaBelief, not {value!r}."
        )
    return path
