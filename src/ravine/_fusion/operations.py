"""torch's element-wise operations, as expressions. Each takes the arguments of its ATen schema."""

import math
import operator
from collections.abc import Callable
from typing import Any

from ravine._compiler.expr import Expr, as_float, lift, where
from ravine._compiler.functions import at_least, at_most, atan2, exp, log, sign, sqrt, tanh
from ravine._fusion.standins import UnfusableError

_LARGEST = 3.4028234663852886e38


def truth(x: Expr) -> Expr:
    return x if x.kind == "bool" else x != 0


def _times(x: Expr, factor: Expr | None) -> Expr:
    return x if factor is None else x * factor


def _div(x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode:
        raise UnfusableError("divides with rounding")
    return x / y


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else at_least(x, min)
    return x if max is None else at_most(x, max)


def _nan_to_num(x: Expr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    without_nan = where(x == x, x, 0 if nan is None else nan)
    x = where(x == math.inf, _LARGEST if posinf is None else posinf, without_nan)
    return where(x == -math.inf, -_LARGEST if neginf is None else neginf, x)


def _log1p(x: Expr) -> Expr:
    return where(abs(x) < 1e-2, x * (1 - x * (0.5 - x * (1 / 3))), log(1 + x))


def _softplus(x: Expr, beta: Any = 1.0, threshold: Any = 20.0) -> Expr:
    return where(x * beta > threshold, x, _log1p(exp(x * beta)) / beta)


def _maximum(x: Expr, y: Expr) -> Expr:
    """A NaN in either passes through."""
    return where((x >= y) | (x != x), x, y)


CONDITIONS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda x, y: truth(x) & truth(y)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda x, y: truth(x) | truth(y)),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda x, y: truth(x) ^ truth(y)),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: ~truth(x)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
}
ELEMENT_WISE: dict[str, Callable[..., Expr]] = {
    **CONDITIONS,
    "add": lambda x, y, alpha=None: x + _times(y, alpha),
    "sub": lambda x, y, alpha=None: x - _times(y, alpha),
    "rsub": lambda x, y, alpha=None: y - _times(x, alpha),
    "mul": operator.mul,
    "div": _div,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": lambda x: abs(lift(as_float(x))),
    "addcmul": lambda x, y, z, value=None: x + _times(y, value) * z,
    "addcdiv": lambda x, y, z, value=None: x + _times(y, value) / z,
    "lerp": lambda x, y, weight: (1 - weight) * x + weight * y,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "hypot": lambda x, y: sqrt(x * x + y * y),
    **dict.fromkeys(("sign", "sgn"), lambda x: sign(lift(as_float(x)))),
    "copysign": lambda x, y: where(y < 0, -abs(x), abs(x)),
    "exp": exp,
    "expm1": lambda x: where(abs(x) < 1e-2, x * (1 + x * (0.5 + x * (1 / 6))), exp(x) - 1),
    "log": log,
    "log1p": _log1p,
    "tanh": tanh,
    "atan": lambda x: atan2(x, 1),
    "atan2": atan2,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "softplus": _softplus,
    "relu": lambda x: at_least(x, 0),
    "maximum": _maximum,
    "minimum": lambda x, y: where((x <= y) | (x != x), x, y),
    "clamp": _clamp,
    "clamp_min": at_least,
    "clamp_max": at_most,
    "nan_to_num": _nan_to_num,
    "where": lambda condition, x, y: where(truth(condition), x, y),
    "masked_fill": lambda x, mask, value: where(truth(mask), value, x),
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: value,
    "zero": lambda x: lift(0),
}
