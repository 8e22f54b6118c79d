"""Powers, exp, log, tanh and atan2 in a kernel, from the operations that every back end rounds alike.

They are within a few units of fp32's last place, and have fp32's range also for fp64 weights.
"""

import math
from collections.abc import Callable, Sequence

from ravine._compiler.expr import Expr, lift, where
from ravine._compiler.functions import at_least, at_most, from_bits, sqrt, to_bits, to_float, to_int

# The first has few enough bits for its product with any exponent to be exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_LARGEST_WHOLE_POWER = 64


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _times_power_of_two(x: Expr, exponent: Expr) -> Expr:
    """In two factors, since the whole may not be an fp32."""
    half = ((exponent + 512) >> 1) - 256
    return x * from_bits((half + 127) << 23) * from_bits((exponent - half + 127) << 23)


def _exp(x: Expr) -> Expr:
    bounded = at_most(at_least(where(x == x, x, 0), -110), 90)
    whole = to_int(bounded * (1 / math.log(2)) + 256.5) - 256
    rest = bounded - to_float(whole) * _LN2_HIGH - to_float(whole) * _LN2_LOW
    result = _times_power_of_two(_polynomial(rest, [1 / math.factorial(n) for n in range(9)]), whole)
    return where(x < -104, 0, where(x == x, result, x))


def _log(x: Expr) -> Expr:
    is_tiny = x < 2.0**-100
    normal = where(is_tiny, x * 2.0**64, x)
    exponent = ((to_bits(normal) + 0x4AFB0D) >> 23 & 255) - 127
    factor = _times_power_of_two(normal, 0 - exponent)  # between sqrt(1/2) and sqrt(2)
    ratio = (factor - 1) / (factor + 1)
    whole = to_float(exponent) - where(is_tiny, 64, 0)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 13, 2)])
    result = series + whole * _LN2_LOW + whole * _LN2_HIGH
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


def _pow(base: Expr, exponent: Expr) -> Expr:
    power = exponent.value if exponent.op == "const" else math.nan
    if not (float(4 * power).is_integer() and abs(power) <= _LARGEST_WHOLE_POWER):
        size = where(exponent == 0, 1, _exp(exponent * _log(abs(base))))
        whole = to_int(at_most(abs(where(exponent == exponent, exponent, 0)), 2**24))
        signed = where(to_float(whole) == abs(exponent), where((whole & 1) == 1, -size, size), math.nan)
        return where(base < 0, signed, size)
    if power < 0:
        return 1 / _pow(base, lift(-power))
    if power != int(power):
        return _pow(sqrt(base), lift(2 * power))
    if power < 2:
        return base if power else lift(1)
    half = _pow(base, lift(power // 2))
    return half * half * base if power % 2 else half * half


def _tanh(x: Expr) -> Expr:
    large = 1 - 2 / (_exp(2 * abs(x)) + 1)
    small = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return where(abs(x) < 0.25, small, where(x < 0, -large, large))


def _atan2(y: Expr, x: Expr) -> Expr:
    is_steep = abs(y) > abs(x)
    slope = where(is_steep, abs(x), abs(y)) / where(is_steep, abs(y), where(x == 0, 1, abs(x)))
    half = slope / (1 + sqrt(1 + slope * slope))  # the tangent of half the angle
    angle = half * _polynomial(half * half, [2 * (-1) ** n / (2 * n + 1) for n in range(10)])
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(x < 0, math.pi - angle, angle)
    return where(y < 0, -angle, angle)


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "log": _log,
    "pow": _pow,
    "tanh": _tanh,
    "atan2": _atan2,
}
