"""Reads what transforms declare, and runs them one after another."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ravine._compiler.expr import Expr, Space, as_float, lift
from ravine._compiler.trace import Options, Trace
from ravine._optimizer.declarations import SHARED, Option, Running, Switch
from ravine._optimizer.language.step import Step
from ravine._optimizer.language.transforms import decoupled_decay

Function = Callable[..., Any]


def _place(function: Function) -> str:
    code = getattr(function, "__code__", None)
    return f"{function.__name__} ({code.co_filename}, line {code.co_firstlineno})" if code else repr(function)


def _arguments(function: Function, *first: str) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(function).parameters.values())
    if sum(each.default is each.empty for each in parameters[: len(first)]) < len(first):
        raise TypeError(f"{_place(function)} must take {' and '.join(first)} first, and then its options.")
    return parameters[len(first) :]


class Chain:
    """An argument with a declaration as its default brings that in; one without a default refers to one."""

    def __init__(
        self,
        transforms: Sequence[Function] = (),
        advance: Function | None = None,
        sparse: Function | None = None,
    ) -> None:
        self._transforms, self._advance = transforms, advance
        self._takes = {each: _arguments(each, "x", "update") for each in transforms}
        self._takes |= {advance: _arguments(advance, "total")} if advance else {}
        self.declared: dict[str, Option | Running | Switch] = {}
        for function, arguments in self._takes.items():
            for each in arguments:
                if each.default is not each.empty:
                    self._declare(each.name, each.default, _place(function))
        for function, arguments in self._takes.items():
            if unknown := [each.name for each in arguments if each.name not in (*self.declared, *SHARED)]:
                raise ValueError(f"{_place(function)} takes {unknown[0]}, which no rules.option declares.")
        self.options = {
            name: each for name, each in self.declared.items() if isinstance(each, Option)
        } | SHARED
        self._switches = {
            name: each.decide for name, each in self.declared.items() if isinstance(each, Switch)
        }
        self._switches |= {"sparse": sparse} if sparse else {}

    def _declare(self, name: str, declaration: Any, place: str) -> None:
        if not isinstance(declaration, Option | Running | Switch):
            raise TypeError(f"In {place}, write {name}=rules.option({declaration!r}) to make it an option.")
        if name in (*SHARED, "params"):
            raise ValueError(
                f"{place} declares {name}, which every optimizer has. Give its default to rules.optimizer, "
                "and use x.lr or x.weight_decay."
            )
        if self.declared.setdefault(name, declaration) is not declaration:
            raise ValueError(f"{place} declares {name} a second time. Leave its default out there.")

    def _call(self, function: Function, options: Options, *first: Any) -> Any:
        return function(*first, **{each.name: getattr(options, each.name) for each in self._takes[function]})

    def __call__(self, trace: Trace, options: Options) -> Expr:
        if not self._transforms:
            return trace.weight
        x = Step(trace, options)
        update = x.grad
        for transform in self._transforms:
            update = self._call(transform, options, x, update)
            if not isinstance(update, Expr) or Space.HISTORY_AXIS in update.space:
                raise TypeError(
                    f"{_place(transform)} must return the new update, not {type(update).__name__}."
                )
            update = lift(as_float(update))
        for name, (role, _) in x._declared.items():
            if role != "weights" and name not in trace.values:
                raise ValueError(f"The state {name!r} is read and never stored. Call x.store({name!r}, ...).")
        update = update if x._is_decay_used else decoupled_decay(x, update)
        return x.weight - (x.lr * update if isinstance(x.lr, Expr) or x.lr != 1 else update)

    def advance(self, options: Options, total: Callable[..., Expr]) -> Mapping[str, Expr]:
        if not self._advance:
            return {}
        changes = self._call(self._advance, options, total)
        if not (
            isinstance(changes, Mapping)
            and all(isinstance(self.declared.get(key), Running) for key in changes)
        ):
            raise TypeError(
                f"{_place(self._advance)} must return a dict of values that rules.running declares."
            )
        return {name: lift(value) for name, value in changes.items()}

    def switches(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {name: decide(group) for name, decide in self._switches.items()}
