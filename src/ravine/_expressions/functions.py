"""The functions that rules and formats are written with."""

from ravine._expressions.expr import Expr, Space, Value, apply, as_float, host, lift, where

AXES = (Space.BATCH_AXIS, Space.ROW_AXIS, Space.COLUMN_AXIS)


def sqrt(x: Value) -> Expr:
    return apply("sqrt", x)


def log(x: Value) -> Expr:
    return apply("log", x)


def exp(x: Value) -> Expr:
    return apply("exp", x)


def tanh(x: Value) -> Expr:
    return apply("tanh", x)


def atan2(y: Value, x: Value) -> Expr:
    return apply("atan2", y, x)


def sign(x: Expr) -> Expr:
    """-1, 0 or 1; NaN where x is not finite, so that a bad gradient shows in the weight."""
    return apply("sign", x) + x * 0


def at_least(x: Value, floor: Value) -> Expr:
    """The larger of the two. A NaN in x passes through, here and in `at_most`."""
    x = lift(x)
    return apply("max", x, floor) if x.kind == "int" else where(x < floor, floor, x)


def at_most(x: Value, ceiling: Value) -> Expr:
    """The smaller of the two."""
    x = lift(x)
    return apply("min", x, ceiling) if x.kind == "int" else where(x > ceiling, ceiling, x)


def average(old: Value, new: Value, beta: Value) -> Expr:
    """One step of an exponential moving average."""
    return beta * lift(old) + (1 - beta) * lift(new)


def to_bits(x: Expr) -> Expr:
    """The bit pattern of x as fp32."""
    return apply("to_bits", x, kind="int")


def from_bits(x: Expr) -> Expr:
    return apply("from_bits", x, kind="float")


def to_int(x: Expr) -> Expr:
    """Rounds towards zero. x must be finite and fit."""
    return apply("to_int", x, kind="int")


def to_float(x: Expr) -> Expr:
    return apply("to_float", x, kind="float")


def block_max(x: Expr) -> Expr:
    """The largest integer in each block of narrow state."""
    return apply("block_max", x)


def block_count(condition: Expr) -> Expr:
    """For how many elements of each block the condition holds."""
    return Expr("block_count", (condition,), "int", condition.space)


def size(axes: Space = Space.ELEMENTS) -> Expr:
    """The global number of positions along these axes."""
    count = lift(1)
    for axis in AXES:
        if axis in axes:
            count = count * host("size", axis)
    return count


def total(x: Expr, keep: Space = Space.TENSOR) -> Expr:
    """The sum over all axes but those in `keep`, across shards."""
    return Expr("sum", (lift(as_float(x)),), space=keep)


def mean(x: Expr, keep: Space = Space.TENSOR) -> Expr:
    return total(x, keep) / at_least(size(x.space & ~keep), 1)
