"""Expression graphs. Operators only record what is to be computed; a back end computes it."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

Kind = Literal["float", "int", "short", "bool"]
_INTEGER_BITS = {"int": 32, "short": 16}
_OF_FLOATS = ("div", "pow", "sqrt", "exp", "log", "tanh", "atan2", "sign")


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
    dtype: str  # a torch dtype's name, or "int4" or "uint4": two to a byte, the first in the low half
    space: Space = Space.ELEMENTS
    span: int = 1
    planes: int = 1  # neighbouring entries that belong to one position, as a 3 x 3 filter's nine do


# Of an entry, for the dtypes that compiled kernels take.
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "uint8": 8, "int4": 4, "uint4": 4}


def is_4_bit(dtype: str) -> bool:
    return dtype.endswith("int4")


def tensor_dtype(dtype: str) -> str:
    """That of the tensor which holds such entries."""
    return dtype.replace("int4", "int8")


_FUNCTIONS = {
    **{name: f"rules.{name}(value)" for name in ("sqrt", "exp", "log", "tanh", "sign", "mean", "norm")},
    **dict.fromkeys(("clamp", "clip", "maximum", "minimum", "max", "min"), "rules.at_least or rules.at_most"),
    **{"sum": "rules.total(value)", "abs": "abs(value)", "where": "rules.where", "lerp": "rules.average"},
}


def _instead(name: str) -> str:
    return f"Use {_FUNCTIONS.get(name.rstrip('_'), 'arithmetic, the functions of ravine.rules, or x.apply')}."


def _binary(op: str, *, swap: bool = False, kind: Kind | None = None) -> Callable[[Expr, Value], Expr]:
    def method(self: Expr, other: Value) -> Expr:
        return apply(op, other, self, kind=kind) if swap else apply(op, self, other, kind=kind)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class Expr:
    """A value that the kernel computes on every step: a weight, a gradient, a state or an option.

    It supports arithmetic, `abs`, comparisons, and `&`, `|` and `~` on comparisons. Integer expressions
    have 32 bits and wrap around, and their `>>` shifts zeros in.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: update / (1 + abs(update)))
    """

    op: str
    args: tuple[Expr, ...] = ()
    kind: Kind = "float"
    space: Space = Space.HOST
    value: Any = None

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", kind="bool"), _binary("lt", swap=True, kind="bool")
    __le__, __ge__ = _binary("le", kind="bool"), _binary("le", swap=True, kind="bool")
    __eq__ = _binary("eq", kind="bool")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that NumPy's numbers leave the operation to us

    def __ne__(self, other: Value) -> Expr:  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> Expr:
        return where(self, 0, 1) > 0

    def __mod__(self, other: Value) -> Expr:
        """For host values, and integers that are not negative."""
        if (result := apply("mod", self, other)).kind == "float" and result.space is not Space.HOST:
            raise TypeError("% takes options and x.count, but not a value that differs between elements.")
        return result

    def __pos__(self) -> Expr:
        return self

    def __neg__(self) -> Expr:
        return self * -1

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError(
            "This value is known only when a step runs, so `if`, `and`, `or`, `not`, `min` and `max` cannot "
            "look at it. Use rules.where(condition, a, b), & | ~, or rules.at_least and rules.at_most. To "
            "branch on an option that is a number, declare a rules.switch."
        )

    def __float__(self) -> float:
        raise TypeError("This value is known only when a step runs. In place of math.sqrt, use rules.sqrt.")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(f"This value is no tensor, and has no .{name}. {_instead(name)}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any) -> Any:
        name = getattr(function, "__name__", "")
        raise TypeError(f"torch's {name} cannot take this value, which is no tensor. {_instead(name)}")


Value = Expr | float


def lift(value: Value, kind: Kind = "float") -> Expr:
    if isinstance(value, Expr):
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"A rule computes with numbers and the values of x, not with a {type(value).__name__}. Declare a "
            "setting with rules.option, and index one that is a tuple."
        )
    if kind in _INTEGER_BITS:
        half = 1 << _INTEGER_BITS[kind] - 1
        return Expr("const", kind=kind, value=(int(value) + half) % (2 * half) - half)
    return Expr("const", kind=kind, value=float(value))


def space_of(args: tuple[Expr, ...]) -> Space:
    space = Space.HOST
    for arg in args:
        space |= arg.space
    return space


def reached(roots: Iterable[Expr], enters: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """The roots, and the arguments of every node that it `enters`, once each."""
    seen, pending = set[Expr](), list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += node.args if enters(node) else ()


def _node(op: str, args: tuple[Expr, ...], kind: Kind) -> Expr:
    return Expr(op, args, kind, space_of(args))


def as_float(value: Value) -> Value:
    if not isinstance(value, Expr) or value.kind == "float":
        return value
    return where(value, 1, 0) if value.kind == "bool" else _node("to_float", (value,), "float")


def _alike(values: tuple[Value, ...], is_logical: bool = False) -> tuple[Expr, ...]:
    """A condition counts as 0 or 1 in arithmetic, and an integer as a float beside a float."""
    kinds = {value.kind for value in values if isinstance(value, Expr)} or {"float"}
    has_fraction = any(isinstance(value, float) and not value.is_integer() for value in values)
    if len(kinds) > 1 or has_fraction or (kinds == {"bool"} and not is_logical):
        values, kinds = tuple(map(as_float, values)), {"float"}
    return tuple(lift(value, *kinds) for value in values)


def apply(op: str, *values: Value, kind: Kind | None = None) -> Expr:
    is_logical = op in ("and", "or", "xor")
    args = _alike(tuple(map(as_float, values)) if op in _OF_FLOATS else values, is_logical)
    if is_logical and args[0].kind == "float":
        raise TypeError("& and | join conditions, which each need brackets: (a > 0) & (b > 0).")
    return _node(op, args, kind or args[0].kind)


def where(condition: Expr | bool, if_true: Value, if_false: Value) -> Expr:
    """Chooses between two values for each element. Use it in place of `if` on an expression.

    Args:
        condition: A comparison.
        if_true: The result where it holds.
        if_false: The result elsewhere. Both values are computed.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: rules.where(x.count > 10, update, 0))
    """
    branches = _alike((if_true, if_false))
    if not isinstance(condition, Expr):  # an option that is a flag
        return branches[not condition]
    condition = condition if condition.kind == "bool" else condition != 0
    return _node("where", (condition, *branches), branches[0].kind)


def host(*key: Any, kind: Kind = "float") -> Expr:
    """A number that the engine supplies on every step, so that a change never recompiles."""
    return Expr("host", kind=kind, value=key)


def load(stored: Stored, kind: Kind | None = None) -> Expr:
    """As a "short", bf16 gives its bits."""
    kind = kind or ("int" if "int" in stored.dtype else "float")
    return Expr("load", kind=kind, space=stored.space, value=stored)


def position(space: Space = Space.ELEMENTS) -> Expr:
    """Each value's index in the whole tensor, however that is sharded, modulo 2**32."""
    return Expr("position", kind="int", space=space)
