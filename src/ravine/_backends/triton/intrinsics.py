"""The functions that printed source calls, as each target does them best. Triton compiles them."""
# mypy: allow-untyped-defs

import triton.language as tl


def _add(a, b):
    return a + b


def _larger(a, b):
    return tl.maximum(a, b)


def _root(x):
    return tl.sqrt_rn(x)


def _scaled_root(x):
    """On ROCm, Triton 3.6 gives NaN for the root of a denormal. Scaling by 2**64 and back is exact."""
    is_tiny = x < 1e-30
    return tl.sqrt_rn(x * tl.where(is_tiny, 2.0**64, 1.0)) * tl.where(is_tiny, 2.0**-32, 1.0)


def _quick_root(x):
    return tl.sqrt(x)


def _reciprocal(x):
    return 1.0 / x


def _roundable_bits(x):
    """Up to 0xFFFF can be added to these, and a NaN stays one."""
    return tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FFF0000)


def _divisor(n):
    """With a factor and a shift that divide any index below 2**30 by it."""
    shift = (n.to(tl.float32).to(tl.uint32, bitcast=True) >> 23) - 126
    factor = (tl.full((), 2**30, tl.int64) << shift.to(tl.int64)) // n + 1
    return n.to(tl.uint32), factor.to(tl.uint32), shift


def _displacement(index, channels, taps):
    """How far from its index an entry of a transposed tensor lies. With one tap and channel, it is 0."""
    index = index.to(tl.uint32)
    channel = tl.umulhi(4 * index, taps[1]) >> taps[2]
    slab = tl.umulhi(4 * channel, channels[1]) >> channels[2]
    place = channel + (slab * (taps[0] - 1) + index - channel * taps[0]) * channels[0]
    return (place - index).to(tl.int32)


def _ptx_root(x):
    return tl.inline_asm_elementwise("sqrt.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


def _ptx_reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


def _ptx_roundable_bits(x):
    """NVIDIA's arithmetic gives only one NaN, 0x7FFFFFFF."""
    return tl.minimum(x.to(tl.int32, bitcast=True), 0x7FFF0000)


PORTABLE = {
    "add": _add,
    "larger": _larger,
    "root": _root,
    "quick_root": _quick_root,
    "reciprocal": _reciprocal,
    "roundable_bits": _roundable_bits,
    "divisor": _divisor,
    "displacement": _displacement,
}
BY_TARGET = {
    "cuda": {"quick_root": _ptx_root, "reciprocal": _ptx_reciprocal, "roundable_bits": _ptx_roundable_bits},
    "hip": {"root": _scaled_root},
}
