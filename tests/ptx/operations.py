"""PTX's arithmetic as C expressions. A key is an opcode without its type, `.rn` and `.ftz`."""

import re

FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "fma": "fmaf({0}, {1}, {2})",
    "div": "{0} / {1}",
    "div.full": "inexact({0} / {1})",
    "div.approx": "fabsf({1}) > 0x1p126f ? {0} * copysignf(0, {1}) : inexact({0} / {1})",
    "rcp": "1 / {0}",
    "rcp.approx": "inexact(1 / {0})",
    "sqrt": "sqrtf({0})",
    "sqrt.approx": "inexact(sqrtf({0}))",
    "rsqrt.approx": "inexact(1 / sqrt({0}))",
    "abs": "fabsf({0})",
    "neg": "-{0}",
    "copysign": "copysignf({1}, {0})",
    "min": "smaller({0}, {1})",
    "max": "larger({0}, {1})",
    "min.NaN": "isunordered({0}, {1}) ? NAN : smaller({0}, {1})",
    "max.NaN": "isunordered({0}, {1}) ? NAN : larger({0}, {1})",
}
# Operands are widened to 128 bits, so nothing overflows, and the result is cut to its type.
INTEGER = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul.lo": "{0} * {1}",
    "mul.wide": "{0} * {1}",
    "mul.hi": "{0} * {1} >> {bits}",
    "mad.lo": "{0} * {1} + {2}",
    "mad.wide": "{0} * {1} + {raw[2]}",
    "mad.hi": "({0} * {1} >> {bits}) + {2}",
    "div": "{1} ? {0} / {1} : -1",
    "rem": "{1} ? {0} % {1} : -1",
    "abs": "{0} < 0 ? -{0} : {0}",
    "neg": "-{0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "min.relu": "{0} < 0 || {1} < 0 ? 0 : {0} < {1} ? {0} : {1}",
    "max.relu": "{0} < 0 && {1} < 0 ? 0 : {0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "lop3": "looked_up({0}, {1}, {2}, {3})",
    "prmt": "permuted({0}, {1}, {2})",
    "popc": "__builtin_popcountll({0})",
    "shl": "(u32){raw[1]} < {bits} ? {0} << (u32){raw[1]} : 0",
    "shr": "{0} >> ((u32){raw[1]} < {bits} ? (u32){raw[1]} : {bits})",
    "shf.l.wrap": "({1} << 32 | {0}) << ({2} & 31) >> 32",
    "shf.r.wrap": "({1} << 32 | {0}) >> ({2} & 31)",
    "bfe": "(u8){2} ? ({type})({0} >> (u8){1} << ({bits} - (u8){2})) >> ({bits} - (u8){2}) : 0",
    "bfi": "{1} ^ (({1} ^ {0} << (u8){2}) & (((s128)1 << (u8){3}) - 1) << (u8){2})",
}
_ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "ne": "!="}
_UNSIGNED = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
INTEGER_COMPARISONS = {name: f"{{0}} {sign} {{1}}" for name, sign in (_ORDERED | _UNSIGNED).items()}
FLOAT_COMPARISONS = {
    "nan": "isunordered({0}, {1})",
    "num": "!isunordered({0}, {1})",
    **{name: "!isunordered({0}, {1}) && " + INTEGER_COMPARISONS[name] for name in _ORDERED},
    **{f"{name}u": "isunordered({0}, {1}) || " + INTEGER_COMPARISONS[name] for name in _ORDERED},
}
_ROUNDINGS = {"rzi": "truncf", "rni": "rintf", "rmi": "floorf", "rpi": "ceilf"}


def is_float(kind):
    return kind in ("f32", "f16", "bf16")


def width(kind):
    return 1 if kind == "pred" else int(re.fullmatch(r"[bsu](\d+)|b?f(16|32)", kind)[0].lstrip("bsuf"))


def c_type(kind):
    """The integer type that holds its bits."""
    return f"{'s' if kind[0] == 's' else 'u'}{max(width(kind), 8)}"


def read(kind, bits, flushes=False):
    if not is_float(kind):
        return f"((s128)({c_type(kind)}){bits})"
    return f"flushed(from_{kind}({bits}))" if flushes else f"from_{kind}({bits})"


def written(kind, value, flushes=False):
    if not is_float(kind):
        return f"((u64)({value}) & {2 ** width(kind) - 1}ull)"
    return f"to_{kind}(flushed({value}))" if flushes else f"to_{kind}({value})"


def packed(parts, bits):
    return " | ".join(f"{written(f'b{bits}', part)} << {bits * place}" for place, part in enumerate(parts))


def _key(words):
    return ".".join(word for word in words if word not in ("rn", "ftz"))


def arithmetic(words, sources):
    """The bits of the result, for the words of an opcode and its sources' bits."""
    *name, kind = words
    if kind.endswith("x2"):
        bits = width(kind[:-2])
        lanes = ([f"({each} >> {shift})" for each in sources] for shift in (0, bits))
        return packed([arithmetic([*name, kind[:-2]], lane) for lane in lanes], bits)
    if name[0] in ("min", "max") and len(sources) == 3:  # from sm_100 on
        return arithmetic(words, [arithmetic(words, sources[:2]), sources[2]])
    if name[-1] == "f32":  # from sm_100 on: all sources but the last have 16 bits
        return arithmetic(name, [*(written("f32", read(kind, each)) for each in sources[:-1]), sources[-1]])
    values = [read(kind, each, "ftz" in name) for each in sources]
    template = (FLOAT if is_float(kind) else INTEGER)[_key(name)]
    value = template.format(*values, raw=sources, bits=width(kind), type=c_type(kind))
    return written(f"b{2 * width(kind)}" if "wide" in name else kind, value, "ftz" in name)


def comparison(words, sources):
    _, *name, kind = words
    template = (FLOAT_COMPARISONS if is_float(kind) else INTEGER_COMPARISONS)[_key(name)]
    return template.format(*(read(kind, each, "ftz" in name) for each in sources))


def conversion(words, sources):
    _, *modifiers, kind, source_kind = words
    if kind.endswith("x2"):
        return packed([conversion([*words[:-2], kind[:-2], source_kind], [s]) for s in sources[::-1]], 16)
    value = read(source_kind, sources[0], "ftz" in modifiers)
    if rounding := _key(modifiers):
        value = f"{_ROUNDINGS[rounding]}({value})"
    if is_float(kind):
        return written(kind, value)
    if is_float(source_kind):
        lowest = f"-((s128){int(kind[0] == 's')} << {width(kind) - 1})"
        value = f"saturated({value}, {lowest}, {lowest} + {2 ** width(kind) - 1}ull)"
    return f"({c_type(kind)}){value}"  # A signed type fills a wider register with its sign.
