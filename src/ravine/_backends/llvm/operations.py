"""A kernel's element-wise operations in LLVM."""

from ravine._backends.llvm.builder import Builder, Value, constant

TYPES = {"float": "float", "int": "i32", "short": "i16", "bool": "i1"}
_FLOAT_OPERATIONS = {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"},
    **{"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"},
}
_INTEGER_OPERATIONS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{"mod": "urem", "shr": "lshr", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"},
}
# `fmuladd` is a product and a sum on a processor that cannot fuse them.
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "max": "smax", "min": "smin", "fma": "fmuladd"}
_CASTS = {"to_bits": "bitcast", "from_bits": "bitcast", "to_int": "fptosi", "to_float": "sitofp"}


def operation(build: Builder, op: str, element: str, args: list[Value]) -> Value:
    x = args[0]
    if op in _CASTS:
        return build.cast(_CASTS[op], x, element)
    if op in _INTRINSICS:
        return build.call(_INTRINSICS[op], args, x.lanes)
    if op == "where":
        return build.select(*args)
    if op == "neg":
        return build.emit(f"fneg {x}", element, x.lanes)
    if op == "sign":
        one = build.call("copysign", [constant(1, "float", x.lanes), x], x.lanes)
        return build.select(build.binary("fcmp one", x, 0, "i1"), one, constant(0, "float", x.lanes))
    operations = _FLOAT_OPERATIONS if x.element == "float" else _INTEGER_OPERATIONS
    return build.binary(operations[op], x, args[1], element)
