"""Expression graphs. Operators only record what is to be computed; a back end computes it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Kind = Literal["float", "int", "bool"]


class Space(enum.Flag):
    """What a value varies over, with a parameter seen as a batch of matrices.

    An operation's space is the union of its arguments'. HOST values are known before the step
    starts; everything else lives on the parameter's device.
    """

    HOST = 0
    TENSOR = enum.auto()
    BATCH_AXIS = enum.auto()
    ROW_AXIS = enum.auto()
    COLUMN_AXIS = enum.auto()
    HISTORY_AXIS = enum.auto()
    MATRICES = TENSOR | BATCH_AXIS
    ROWS = MATRICES | ROW_AXIS
    COLUMNS = MATRICES | COLUMN_AXIS
    ELEMENTS = ROWS | COLUMNS
    HISTORY = TENSOR | HISTORY_AXIS


class Stored(NamedTuple):
    """A named array that every parameter has. One entry serves `span` neighbouring values."""

    name: str
    dtype: str  # a torch dtype's name, or "uint4": two to a byte, the first in the low half
    space: Space = Space.ELEMENTS
    span: int = 1


def _binary(op: str, *, swap: bool = False, kind: Kind | None = None) -> Callable[[Expr, Value], Expr]:
    def method(self: Expr, other: Value) -> Expr:
        return apply(op, other, self, kind=kind) if swap else apply(op, self, other, kind=kind)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class Expr:
    """One node. Integers have 32 bits and wrap; `>>` shifts zeros in."""

    op: str
    args: tuple[Expr, ...] = ()
    kind: Kind = "float"
    space: Space = Space.HOST
    value: Any = None

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swap=True)  # host values only
    __mod__ = _binary("mod")  # host values, and integers that are not negative
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", kind="bool"), _binary("lt", swap=True, kind="bool")
    __le__, __ge__ = _binary("le", kind="bool"), _binary("le", swap=True, kind="bool")
    equals = _binary("eq", kind="bool")

    def __neg__(self) -> Expr:
        return self * -1

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no value while it is traced: use where(), or a rule's _switches.")


Value = Expr | float


def lift(value: Value, kind: Kind = "float") -> Expr:
    if isinstance(value, Expr):
        return value
    number = (int(value) + 2**31) % 2**32 - 2**31 if kind == "int" else float(value)
    return Expr("const", kind=kind, value=number)


def _node(op: str, args: tuple[Expr, ...], kind: Kind) -> Expr:
    space = Space.HOST
    for arg in args:
        space |= arg.space
    return Expr(op, args, kind, space)


def _alike(values: tuple[Value, ...]) -> tuple[Expr, ...]:
    kinds = {value.kind for value in values if isinstance(value, Expr)} or {"float"}
    if len(kinds) > 1:
        raise TypeError(f"Cannot mix {sorted(kinds)} in one operation: convert one side.")
    return tuple(lift(value, *kinds) for value in values)


def apply(op: str, *values: Value, kind: Kind | None = None) -> Expr:
    args = _alike(values)
    return _node(op, args, kind or args[0].kind)


def where(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    branches = _alike((if_true, if_false))
    return _node("where", (condition, *branches), branches[0].kind)


def host(*key: Any, kind: Kind = "float") -> Expr:
    """A number that the engine supplies on every step, so that a change never recompiles."""
    return Expr("host", kind=kind, value=key)


def load(stored: Stored) -> Expr:
    return Expr("load", kind="int" if "int" in stored.dtype else "float", space=stored.space, value=stored)


def position(space: Space = Space.ELEMENTS) -> Expr:
    """Each value's index in the whole tensor, however that is sharded, modulo 2**32."""
    return Expr("position", kind="int", space=space)
