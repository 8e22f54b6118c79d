"""Works out host values, such as bias corrections, in fp64 and for all tensors of a bucket at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ravine._backends.interface import Scalars
from ravine._expressions.expr import Expr

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "mod": np.mod,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "log": np.log,
    "exp": np.exp,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "where": np.where,
}


class HostValues:
    """`supply` gives a leaf's value from its key: one number, or one for each tensor."""

    def __init__(self, supply: Callable[..., Any], tensors: int) -> None:
        self._supply, self._tensors = supply, tensors
        self._known: dict[Expr, Any] = {}

    def _value(self, node: Expr) -> Any:
        if node.op == "const":
            return node.value
        if node not in self._known:
            if node.op == "host":
                self._known[node] = self._supply(*node.value)
            else:
                self._known[node] = _OPERATIONS[node.op](*map(self._value, node.args))
        return self._known[node]

    def table(self, nodes: Sequence[Expr]) -> Scalars:
        table = np.empty((len(nodes), self._tensors))
        with np.errstate(all="ignore"):  # where() works out the branch that it drops, too
            for row, node in enumerate(nodes):
                table[row] = self._value(node)
        return table
