"""Makes a rule's constructor, and the list of its arguments, from the options that are declared."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim.optimizer import ParamsT

from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.declarations import IMPLEMENTATION, Option
from ravine._optimizer.kohya import kohyas_arguments
from ravine._optimizer.options import optional, suggest
from ravine._optimizer.settings import tensors_in

_Parameter = inspect.Parameter


def _parsed(name: str, option: Option, value: Any) -> Any:
    """A default may be a mere marker for `prepare`, and a tensor stays its owner's."""
    if tensors_in(value) or (isinstance(value, str) and value == option.default):
        return value
    return (optional(option.parse) if option.default is None else option.parse)(name, value)


@dataclass(frozen=True)
class Constructor:
    rule: type[RuleOptimizer]
    declared: Mapping[str, Option]
    order: str
    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any]
    # The defaults of the rule's first name, which are what trainers mean by it.
    for_trainers: Mapping[str, Any]
    prepare: Callable[[dict[str, Any]], None] | None
    after_init: Callable[[Any], None] | None

    def _options(self) -> dict[str, Option]:
        known, listed = {**IMPLEMENTATION, **self.declared}, self.order.replace("*", " ").split()
        for name in (*listed, *self.defaults, *self.fixed):
            if name not in known:
                raise TypeError(f"No transform declares an option {name!r}. {suggest(name, self.declared)}")
        ordered = (name for name in dict.fromkeys([*listed, *self.declared]) if name not in self.fixed)
        return {
            name: replace(known[name], default=self.defaults.get(name, known[name].default))
            for name in ordered
        }

    def _signature(self, options: Mapping[str, Option]) -> inspect.Signature:
        either, positional = _Parameter.POSITIONAL_OR_KEYWORD, self.order.partition("*")[0].split()
        parameters = [
            _Parameter("self", either),
            _Parameter("params", either, annotation=ParamsT | nn.Module if self.rule._route else ParamsT),
        ]
        for name, each in options.items():
            kind = either if name in positional else _Parameter.KEYWORD_ONLY
            annotation = each.annotation | None if each.default is None else each.annotation
            parameters.append(_Parameter(name, kind, default=each.default, annotation=annotation))
        return inspect.Signature(parameters, return_annotation=None)

    def install(self) -> None:
        rule, options = self.rule, self._options()
        signature, usual = self._signature(options), {name: each.default for name, each in options.items()}

        def __init__(optimizer: RuleOptimizer, /, *args: Any, **given: Any) -> None:
            for name in given.keys() - options.keys() - {"params"}:
                raise TypeError(
                    f"{rule._name} got an unexpected keyword argument {name!r}. {suggest(name, options)}"
                )
            _, *stated = signature.bind(optimizer, *args, **given).arguments.items()
            arguments = {**usual, **self.fixed, **self._under_kohya(optimizer), **dict(stated)}
            model = arguments["params"]
            if rule._route and isinstance(model, nn.Module):
                arguments["params"] = rule._route(model, arguments)
            if self.prepare:
                arguments |= {name: _parsed(name, each, arguments[name]) for name, each in options.items()}
                self.prepare(arguments)
            RuleOptimizer.__init__(optimizer, arguments)
            optimizer._note_routing(model)
            if self.after_init:
                self.after_init(optimizer)

        __init__.__signature__ = signature  # type: ignore[attr-defined]
        __init__.__annotations__ = {
            name: each.annotation for name, each in list(signature.parameters.items())[1:]
        }
        __init__.__qualname__, __init__.__module__ = f"{rule.__qualname__}.__init__", rule.__module__
        rule.__init__ = __init__  # type: ignore[method-assign, assignment]
        helps = {
            "params": f"Tensors, named tensors{', groups or a module' if rule._route else ' or groups'}."
        }
        helps |= {name: each.help for name, each in options.items()}
        lines = (
            textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, text in helps.items()
        )
        text, *example = inspect.cleandoc(rule.__doc__ or rule._name).partition("\n\nExample:")
        rule.__doc__ = "\n".join([text, "", "Args:", *lines]) + "".join(example)

    def _under_kohya(self, optimizer: RuleOptimizer) -> Mapping[str, Any]:
        if (arguments := kohyas_arguments()) is None:
            return {}
        if hasattr(optimizer, "eval") and not arguments.optimizer_type.lower().endswith("schedulefree"):
            arguments.optimizer_type += "ScheduleFree"  # Only then does it call eval() before it saves.
        return self.for_trainers
