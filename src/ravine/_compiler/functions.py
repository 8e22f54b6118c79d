"""The functions that rules and formats are written with."""

from ravine._compiler.expr import Expr, Space, Value, apply, as_float, host, lift, where

AXES = (Space.BATCH_AXIS, Space.ROW_AXIS, Space.COLUMN_AXIS)


def sqrt(x: Value) -> Expr:
    """The square root of each element.

    Args:
        x: An expression or a number.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: update / rules.sqrt(x.count))
    """
    return apply("sqrt", x)


def log(x: Value) -> Expr:
    """The natural logarithm of each element.

    Args:
        x: An expression or a number.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: update / rules.log(1 + x.count))
    """
    return apply("log", x)


def exp(x: Value) -> Expr:
    """The exponential of each element.

    Args:
        x: An expression or a number.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: update * rules.exp(-abs(x.weight)))
    """
    return apply("exp", x)


def tanh(x: Value) -> Expr:
    """The hyperbolic tangent of each element.

    Args:
        x: An expression or a number.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: rules.tanh(update))
    """
    return apply("tanh", x)


def atan2(y: Value, x: Value) -> Expr:
    """The angle of the point (x, y): a bounded form of `y / x` that needs no epsilon.

    Args:
        y: The numerator.
        x: The denominator.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: rules.atan2(update, rules.rms(update)))
    """
    return apply("atan2", y, x)


def sign(x: Expr) -> Expr:
    """-1, 0 or 1. It is NaN where x is not finite, so that a bad gradient shows in the weight.

    Args:
        x: An expression.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: rules.sign(update))
    """
    return apply("sign", x) + x * 0


def at_least(x: Value, floor: Value) -> Expr:
    """The larger of two values.

    Args:
        x: The value to limit. A NaN in it passes through.
        floor: The lower limit.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: rules.at_least(update, -1))
    """
    x = lift(x)
    return apply("max", x, floor) if x.kind in ("int", "short") else where(x < floor, floor, x)


def at_most(x: Value, ceiling: Value) -> Expr:
    """The smaller of two values.

    Args:
        x: The value to limit. A NaN in it passes through.
        ceiling: The upper limit.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: rules.at_most(update, 1))
    """
    x = lift(x)
    return apply("min", x, ceiling) if x.kind in ("int", "short") else where(x > ceiling, ceiling, x)


def average(old: Value, new: Value, beta: Value) -> Expr:
    """One step of an exponential moving average: `beta * old + (1 - beta) * new`.

    Args:
        old: The average so far.
        new: The value to move towards.
        beta: The decay rate.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: rules.average(update, x.weight, 0.99))
    """
    return beta * lift(old) + (1 - beta) * lift(new)


def to_bits(x: Expr) -> Expr:
    """The bit pattern of x as fp32."""
    return x.args[0] if x.op == "from_bits" else apply("to_bits", x, kind="int")


def from_bits(x: Expr) -> Expr:
    return apply("from_bits", x, kind="float")


def to_int(x: Expr) -> Expr:
    """Rounds towards zero. x must be finite and fit."""
    return apply("to_int", x, kind="int")


def to_float(x: Expr) -> Expr:
    return apply("to_float", x, kind="float")


def high_half(x: Expr) -> Expr:
    """An integer's upper 16 bits. A processor works on twice as many such shorts at once.

    Their lanes may lie in another order, so a comparison chooses only between values of its own width.
    """
    return x.args[0] if x.op == "as_high_half" else apply("high_half", x, kind="short")


def as_high_half(x: Expr) -> Expr:
    """The integer with this short as its upper half, and zeros below."""
    return apply("as_high_half", x, kind="int")


def block_start(block: int) -> Expr:
    """The position of the first element of each block."""
    return Expr("block_start", kind="int", space=Space.ELEMENTS, value=block)


def index_in_block() -> Expr:
    return Expr("index_in_block", kind="short", space=Space.ELEMENTS)


def block_max(x: Expr) -> Expr:
    """The largest integer in each block of quantized state."""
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
    return total(x, keep) * (1 / at_least(size(x.space & ~keep), 1))
