"""Writes LLVM instructions as text."""

import itertools
import struct
from collections.abc import Iterable
from typing import NamedTuple

TYPES = {"float": "float", "int": "i32", "short": "i16", "bool": "i1"}
_SUFFIXES = {"float": "f32", "i32": "i32", "i16": "i16", "i64": "i64"}
_FLOAT_OPERATIONS = {name: f"f{name}" for name in ("add", "sub", "mul", "div")}
_FLOAT_OPERATIONS |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}
_INTEGER_OPERATIONS = {name: name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")}
_INTEGER_OPERATIONS |= {"mod": "urem", "shr": "lshr", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"}
# `fmuladd` is a product and a sum on a processor that cannot fuse them.
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "max": "smax", "min": "smin", "fma": "fmuladd"}
_CASTS = {"to_bits": "bitcast", "from_bits": "bitcast", "to_int": "fptosi", "to_float": "sitofp"}


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value(NamedTuple):
    """One lane means a scalar, which is the same for the whole vector."""

    name: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(number: float, element: str, lanes: int = 1) -> Value:
    text = str(number)
    if element == "float":  # written as the double that equals the rounded float
        (single,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', single).hex()}"
    return Value(text if lanes == 1 else f"splat ({element} {text})", element, lanes)


def integers(numbers: Iterable[int], element: str = "i32") -> Value:
    items = [f"{element} {number}" for number in numbers]
    return Value(f"<{', '.join(items)}>", element, len(items))


def read_words(base: str, type_: str = "i64", /, **fields: int | str) -> str:
    """Loads the 64-bit words at these indices from a pointer, each into the register of its name."""
    return "\n".join(
        f"%{name}.at = getelementptr i64, ptr %{base}, i64 {index}\n%{name} = load {type_}, ptr %{name}.at"
        for name, index in fields.items()
    )


class Builder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._numbers = itertools.count()

    def fresh_name(self) -> str:
        return f"v{next(self._numbers)}"

    def emit(self, text: str, element: str, lanes: int = 1) -> Value:
        name = f"%{self.fresh_name()}"
        self.lines.append(f"{name} = {text}")
        return Value(name, element, lanes)

    def binary(self, operation: str, x: Value, y: Value | float, element: str | None = None) -> Value:
        other = y if isinstance(y, Value) else constant(y, x.element, x.lanes)
        return self.emit(f"{operation} {x}, {other.name}", element or x.element, x.lanes)

    def cast(self, how: str, x: Value, element: str) -> Value:
        if x.element == element:
            return x
        return self.emit(f"{how} {x} to {type_of(element, x.lanes)}", element, x.lanes)

    def regrouped(self, x: Value, element: str, lanes: int) -> Value:
        """The same bits in other lanes."""
        return self.emit(f"bitcast {x} to {type_of(element, lanes)}", element, lanes)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.emit(f"select {condition}, {if_true}, {if_false}", if_true.element, if_true.lanes)

    def call(self, name: str, args: list[Value], lanes: int, flags: str = "") -> Value:
        last = args[-1]
        result = type_of(last.element, lanes)
        function = f"@llvm.{name}.{f'v{last.lanes}' * (last.lanes > 1)}{_SUFFIXES[last.element]}"
        self.declarations.add(f"declare {result} {function}({', '.join(arg.type for arg in args)})")
        text = f"call {flags} {result} {function}({', '.join(map(str, args))})"
        return self.emit(text, last.element, lanes)

    def operation(self, op: str, element: str, args: list[Value]) -> Value:
        """One of a kernel's element-wise operations."""
        x = args[0]
        if op in _CASTS:
            return self.cast(_CASTS[op], x, element)
        if op in _INTRINSICS:
            return self.call(_INTRINSICS[op], args, x.lanes)
        if op == "where":
            return self.select(*args)
        if op == "neg":
            return self.emit(f"fneg {x}", element, x.lanes)
        if op == "sign":
            one = self.call("copysign", [constant(1, "float", x.lanes), x], x.lanes)
            return self.select(self.binary("fcmp one", x, 0, "i1"), one, constant(0, "float", x.lanes))
        operations = _FLOAT_OPERATIONS if x.element == "float" else _INTEGER_OPERATIONS
        return self.binary(operations[op], x, args[1], element)

    def shuffle(self, x: Value, lanes: Iterable[int], y: Value | None = None) -> Value:
        picks = integers(lanes)
        return self.emit(f"shufflevector {x}, {y or f'{x.type} poison'}, {picks}", x.element, picks.lanes)

    def halves(self, x: Value) -> tuple[Value, Value]:
        return self.shuffle(x, range(x.lanes // 2)), self.shuffle(x, range(x.lanes // 2, x.lanes))

    def joined(self, x: Value, y: Value) -> Value:
        return self.shuffle(x, range(2 * x.lanes), y)

    def widen(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        one = self.emit(f"insertelement {type_of(x.element, lanes)} poison, {x}, i64 0", x.element, lanes)
        return self.shuffle(one, [0] * lanes)

    def offset(self, address: Value, distance: Value | int, unit: int = 1) -> Value:
        steps = distance if isinstance(distance, Value) else constant(distance, "i64")
        return self.emit(f"getelementptr [{unit} x i8], {address}, {steps}", "ptr")

    def load(self, address: Value, element: str, lanes: int = 1) -> Value:
        return self.emit(f"load {type_of(element, lanes)}, {address}, align 1", element, lanes)

    def store(self, address: Value, x: Value) -> None:
        self.lines.append(f"store {x}, {address}, align 1")

    def prefetch(self, address: Value) -> None:
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0({address}, i32 0, i32 3, i32 1)")
