"""Prints a kernel's element-wise instructions as Triton expressions."""

import numpy as np

from ravine._compiler.expr import BITS, tensor_dtype
from ravine._compiler.kernel import Instruction

# bf16 is widened and narrowed as an integer: the interpreter's conversions differ from a GPU's.
POINTEES = {dtype: f"tl.{tensor_dtype(dtype)}" for dtype in BITS} | {"bfloat16": "tl.int16"}
AS_FLOAT, AS_INT, _AS_UNSIGNED = (f".to(tl.{name}, bitcast=True)" for name in ("float32", "int32", "uint32"))
_OPERATIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "fma": "tl.fma({0}, {1}, {2})",
    "neg": "{0} * -1.0",
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "root({0})",
    "quick_root": "quick_root({0})",
    "reciprocal": "reciprocal({0})",
    "roundable_bits": "roundable_bits({0})",
    "below": f"{{0}}{_AS_UNSIGNED} < {{1}}{_AS_UNSIGNED}",
    "mod": f"({{0}}{_AS_UNSIGNED} % {{1}}{_AS_UNSIGNED}){AS_INT}",
    "abs": "tl.abs({0})",
    "sign": "tl.where({0} > 0.0, 1.0, tl.where({0} < 0.0, -1.0, 0.0))",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "where": "tl.where({0}, {1}, {2})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": f"({{0}}{_AS_UNSIGNED} >> {{1}}{_AS_UNSIGNED}){AS_INT}",
    "to_bits": "{0}" + AS_INT,
    "from_bits": "{0}" + AS_FLOAT,
    "to_int": "{0}.to(tl.int32)",
    "to_float": "{0}.to(tl.float32)",
}
_APPROXIMATE = {"div": "{0} / {1}", "sqrt": "tl.sqrt({0})"}


def expression(step: Instruction, is_low_precision: bool) -> str:
    """Instruction number n's value is called `vn`."""
    if step.op == "const":
        # As bits: Triton would make a literal outside fp32's normal range an fp64.
        with np.errstate(over="ignore"):
            bits = np.float32(step.value).view(np.int32) if step.kind == "float" else step.value
        word = f"tl.full((), {int(bits)}, tl.int32)"
    elif step.op == "scalar":
        word = f"tl.load(own_scalars + {step.value:d})"
    else:
        operations = _OPERATIONS | _APPROXIMATE if is_low_precision else _OPERATIONS
        return operations[step.op].format(*(f"v{arg}" for arg in step.args))
    return word + AS_FLOAT if step.kind == "float" else word


def widened(stored: str, dtype: str) -> str:
    if dtype == "bfloat16":
        return f"({stored}.to(tl.int32) << 16){AS_FLOAT}"
    return f"{stored}.to(tl.{'int32' if 'int' in dtype else 'float32'})"


def narrowed(value: str, dtype: str) -> str:
    if dtype == "bfloat16":
        return f"({value}{AS_INT} >> 16).to(tl.int16)"
    return f"{value}.to({POINTEES[dtype]})"
