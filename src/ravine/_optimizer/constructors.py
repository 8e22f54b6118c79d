"""Gives a class its constructor, with a signature for editors and config parsers, and lists its arguments."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim.optimizer import ParamsT

from ravine._optimizer.declarations import IMPLEMENTATION, Option
from ravine._optimizer.options import brief_errors, suggest
from ravine._optimizer.rule import Rule

_Parameter = inspect.Parameter


def arguments_of(
    declared: Mapping[str, Option], order: str, defaults: Mapping[str, Any], fixed: Mapping[str, Any]
) -> dict[str, Option]:
    """Those that `order` lists come first."""
    known, listed = {**IMPLEMENTATION, **declared}, order.replace("*", " ").split()
    for name in (*listed, *defaults, *fixed):
        if name not in known:
            raise TypeError(f"No transform declares an option {name!r}. {suggest(name, declared)}")
    ordered = (name for name in dict.fromkeys([*listed, *declared]) if name not in fixed)
    return {name: replace(known[name], default=defaults.get(name, known[name].default)) for name in ordered}


def add_constructor(
    cls: type, rule: Rule, initialise: Callable[[Any, dict[str, Any]], None], rest: str | None = None
) -> None:
    """`initialise` gets the new object and the arguments that were stated. `rest` names further keywords."""
    either = _Parameter.POSITIONAL_OR_KEYWORD
    parameters = [_Parameter("params", either, annotation=ParamsT | nn.Module if rule.route else ParamsT)]
    for name, option in rule.arguments.items():
        kind = either if name in rule.positional else _Parameter.KEYWORD_ONLY
        annotation = option.annotation | None if option.default is None else option.annotation
        parameters.append(_Parameter(name, kind, default=option.default, annotation=annotation))
    parameters += [_Parameter(rest, _Parameter.VAR_KEYWORD, annotation=Any)] if rest else []
    signature = inspect.Signature([_Parameter("self", either), *parameters], return_annotation=None)

    @brief_errors()
    def construct(optimizer: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        known = {name: value for name, value in keywords.items() if name in ("params", *rule.arguments)}
        _, *stated = signature.bind(optimizer, *args, **known).arguments.items()
        initialise(optimizer, dict(stated) | keywords)

    def __init__(optimizer: Any, /, *args: Any, **keywords: Any) -> None:
        construct(optimizer, args, keywords)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    __init__.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    __init__.__qualname__, __init__.__module__ = f"{cls.__qualname__}.__init__", cls.__module__
    cls.__init__ = __init__  # type: ignore[misc]


def with_arguments(doc: str, rule: Rule, **more: str) -> str:
    """The docstring, with a list of the arguments before its example."""
    helps = {"params": f"Tensors, named tensors{', groups or a module' if rule.route else ' or groups'}."}
    helps |= {name: option.help for name, option in rule.arguments.items()} | more
    lines = (
        textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in helps.items()
    )
    text, *example = inspect.cleandoc(doc).partition("\n\nExample:")
    return "\n".join([text, "", "Args:", *lines]) + "".join(example)
