"""Works out the numbers that kernels take, such as bias corrections, in fp64 and for many tensors at once.

A number that depends on a torch tensor, such as an lr that lies on a GPU, is worked out on that device.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import Uploads, widest_float
from ravine._backends.interface import Scalar
from ravine._compiler.expr import Expr
from ravine._compiler.program import Stage

# By key. A number is NumPy's, which divides by zero without raising.
Leaves = Mapping[tuple[Any, ...], Scalar]
_HOST_TYPES = frozenset((np.float64, np.ndarray))


def picker(indices: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """Takes these items of a list, at the speed of C."""
    first = indices[0] if indices else 0
    is_run = list(indices) == list(range(first, first + len(indices)))
    return (
        operator.itemgetter(slice(first, first + len(indices))) if is_run else operator.itemgetter(*indices)
    )


def leaves_of(source: str, values: Mapping[str, Any]) -> dict[tuple[Any, ...], Scalar]:
    """For the values that are numbers, tensors, or tuples of those."""
    return {
        (source, name, index): item if isinstance(item, Tensor) else np.float64(item)
        for name, value in values.items()
        for index, item in (enumerate(value) if isinstance(value, tuple) else [(None, value)])
        if not (item is None or isinstance(item, str))
    }


def _where_on_host(condition: Any, if_true: Any, if_false: Any) -> Any:
    if condition.ndim:
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


_Operations = dict[str, Callable[..., Any]]
_NAMED_ALIKE = ("add", "sub", "mul", "pow", "mod", "abs", "lt", "le", "eq", "xor")
_OPERATORS: _Operations = {name: getattr(operator, name) for name in _NAMED_ALIKE}
_OPERATORS |= {"div": operator.truediv, "and": operator.and_, "or": operator.or_}
_FUNCTIONS = ("sqrt", "log", "exp", "tanh", "sign")
_ON_HOST = _OPERATORS | {name: getattr(np, name) for name in _FUNCTIONS}
_ON_HOST |= {"atan2": np.arctan2, "where": _where_on_host}
_ON_DEVICE = _OPERATORS | {name: getattr(torch, name) for name in (*_FUNCTIONS, "atan2", "where")}


def _on_device(op: str, args: Sequence[Any], upload: Uploads, name: Hashable) -> Any:
    if op == "where" and not isinstance(args[0], Tensor) and not args[0].ndim:
        return _where_on_host(*args)
    wide = widest_float(upload.device)

    def moved(place: int, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return arg
        if arg.ndim:
            is_narrowed = wide is torch.float32 and arg.dtype == float
            return upload((name, place), arg.astype(np.float32) if is_narrowed else arg)
        if op in ("where", "atan2"):  # which would round two numbers to fp32, or take none
            return torch.full((), arg.item(), dtype=wide, device=upload.device)
        return arg.item()

    return _ON_DEVICE[op](*(moved(*each) for each in enumerate(args)))


class HostProgram:
    """Expressions of host values, as a list of operations. NumPy's warnings are the caller's to silence."""

    def __init__(self, results: Sequence[Expr]) -> None:
        nodes: dict[Expr, None] = {}  # each after its arguments

        def visit(node: Expr) -> None:
            if node not in nodes:
                for arg in node.args:
                    visit(arg)
                nodes[node] = None

        for result in results:
            visit(result)
        constants = [node for node in nodes if node.op == "const"]
        self._constants = [np.float64(node.value) for node in constants]
        self.leaves: list[tuple[Any, ...]] = list(dict.fromkeys(n.value for n in nodes if n.op == "host"))
        self._float_leaves = {node.value for node in nodes if node.op == "host" and node.kind == "float"}
        numbers = {node: number for number, node in enumerate(constants)}
        numbers |= {n: len(constants) + self.leaves.index(n.value) for n in nodes if n.op == "host"}
        known: dict[tuple[str, tuple[int, ...]], int] = {}
        for node in nodes:
            if node.args:
                step = node.op, tuple(map(numbers.__getitem__, node.args))
                numbers[node] = known.setdefault(step, len(constants) + len(self.leaves) + len(known))
        self._steps = [(op, _ON_HOST[op], picker(args)) for op, args in known]
        self._results = picker([numbers[result] for result in results])

    def __call__(self, leaves: Leaves, upload: Uploads) -> Sequence[Any]:
        """Leaves that are tensors go to `upload`'s device."""
        values: list[Any] = [*self._constants, *map(leaves.__getitem__, self.leaves)]
        if _HOST_TYPES.issuperset(map(type, values)):
            for _, function, pick in self._steps:
                values.append(function(*pick(values)))
            return self._results(values)
        for number, key in enumerate(self.leaves, len(self._constants)):
            if isinstance(values[number], Tensor):
                dtype = widest_float(upload.device) if key in self._float_leaves else None
                values[number] = values[number].to(upload.device, dtype)
        for op, function, pick in self._steps:
            args = pick(values)
            is_on_device = any(isinstance(arg, Tensor) for arg in args)
            values.append(
                _on_device(op, args, upload, (self, len(values))) if is_on_device else function(*args)
            )
        return self._results(values)


@functools.cache
def scalars_of(stage: Stage) -> HostProgram:
    return HostProgram(stage.scalars)
