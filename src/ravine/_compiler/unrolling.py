"""Rewrites a rule's expressions for matrices with very short rows, such as a convolution's filters.

Each entry along an unrolled axis becomes an expression of its own, a plane, and a sum along that axis becomes
a few additions. A kernel's vectors then run over the axis before: the rows, or the matrices.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping

from ravine._compiler.expr import Expr, Space, Stored, load, position
from ravine._compiler.functions import AXES

Index = tuple[int, ...]


class Unrolling:
    def __init__(self, sizes: tuple[int, ...]) -> None:
        """Takes the columns, or the rows and columns."""
        self._sizes = dict(zip(AXES[-len(sizes) :], sizes, strict=True))
        self._planes: dict[tuple[Expr, Index], Expr] = {}

    def _space(self, space: Space) -> Space:
        """The axes that are left move to the end."""
        if AXES[-len(self._sizes) - 1] in space:
            return Space.ELEMENTS
        return Space.ROWS if Space.BATCH_AXIS in space else space

    def _indices(self, space: Space) -> list[Index]:
        return list(itertools.product(*(range(n if axis in space else 1) for axis, n in self._sizes.items())))

    def _array(self, array: Stored) -> Stored:
        return array._replace(space=self._space(array.space), planes=len(self._indices(array.space)))

    def stores(self, values: Mapping[Stored, Expr]) -> dict[Stored, Expr]:
        result = {}
        for array, value in values.items():
            planes = tuple(self.plane(value, index) for index in self._indices(array.space))
            joined = Expr("planes", planes, value.kind, self._space(array.space))
            result[self._array(array)] = joined if len(planes) > 1 else planes[0]
        return result

    def plane(self, node: Expr, index: Index = (0, 0)) -> Expr:
        index = tuple(at * (axis in node.space) for axis, at in zip(self._sizes, index, strict=False))
        if (node, index) not in self._planes:
            self._planes[node, index] = node if node.space is Space.HOST else self._rewritten(node, index)
        return self._planes[node, index]

    def _rewritten(self, node: Expr, index: Index) -> Expr:
        space, number = self._space(node.space), self._indices(node.space).index(index)
        if node.op == "load":
            whole = load(array := self._array(node.value), node.kind)
            return Expr("plane", (whole,), node.kind, space, number) if array.planes > 1 else whole
        if node.op == "position" and space is Space.ELEMENTS:
            return position() * math.prod(self._sizes.values()) + number
        if node.op == "sum":
            (term,), offsets = node.args, self._indices(node.args[0].space & ~node.space)
            terms = (self.plane(term, tuple(map(operator.add, index, offset))) for offset in offsets)
            added = functools.reduce(operator.add, terms)
            if Space.BATCH_AXIS in node.space and added.space is space:
                return added
            return Expr("sum", (added,), space=space, value=node.value)
        return Expr(node.op, tuple(self.plane(arg, index) for arg in node.args), node.kind, space, node.value)
