"""Prints the inner loop: a kernel's instructions over a span of one row, a vector at a time."""

import struct
from typing import NamedTuple

from ravine._expressions.kernel import Access, Instruction, Kernel, Operand

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "uint8": 8, "uint4": 4}
_TYPES = {"float": "float", "int": "i32", "bool": "i1"}
_STORED_TYPES = {"float32": "float", "bfloat16": "i16", "float16": "half", "int8": "i8", "uint8": "i8"}
_SUFFIXES = {"float": "f32", "i32": "i32"}
# No fast-math flags and no fused multiply-add: every back end and processor rounds alike.
_BINARY = {
    "float": {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"},
    "i32": {"add": "add", "sub": "sub", "mul": "mul", "mod": "urem", "shl": "shl", "shr": "lshr"},
}
_BITWISE = ("and", "or", "xor")
_COMPARISONS = {"lt": ("olt", "slt"), "le": ("ole", "sle"), "eq": ("oeq", "eq")}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "max": "smax", "min": "smin"}
_CASTS = {"to_bits": "bitcast", "from_bits": "bitcast", "to_int": "fptosi", "to_float": "sitofp"}
_PREFETCH_BYTES = 1024


def is_vector(operand: Operand) -> bool:
    """Whether the operand's pointer moves along the row."""
    return operand.access in (Access.EACH, Access.COLUMN)


class Value(NamedTuple):
    """An IR value. One lane means a scalar, which is the same for the whole vector."""

    name: str
    element: str
    lanes: int

    @property
    def type(self) -> str:
        return _type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def _type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _constant(number: float, element: str, lanes: int = 1) -> Value:
    text = str(number)
    if element == "float":
        (single,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', single).hex()}"
    return Value(text if lanes == 1 else f"splat ({element} {text})", element, lanes)


class SpanPrinter:
    """`@span` takes a pointer for each operand, the scalars, a count and the first position.

    It reads and writes whole vectors; lanes past the count stay out of the sums.
    """

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self._kernel, self._lanes = kernel, lanes
        self._entry: list[str] = []
        self._loop: list[str] = []
        self._exit: list[str] = []
        self._lines = self._loop
        self._count = 0
        self._declarations = {"declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"}

    def text(self) -> str:
        values: list[Value] = []
        for step in self._kernel.instructions:
            values.append(self._instruction(step, [values[arg] for arg in step.args]))
        pointers = "".join(f"ptr noalias %a{index}, " for index in range(len(self._kernel.operands)))
        return "\n".join(
            [
                *sorted(self._declarations),
                f"define internal void @span({pointers}ptr noalias %scalars, i64 %count, i32 %first) #0 {{",
                "entry:",
                *self._entry,
                "br label %loop",
                "loop:",
                "%at = phi i64 [0, %entry], [%next, %loop]",
                *self._loop,
                f"%next = add nuw i64 %at, {self._lanes}",
                "%more = icmp ult i64 %next, %count",
                "br i1 %more, label %loop, label %exit",
                "exit:",
                *self._exit,
                "ret void",
                "}",
            ]
        )

    def _emit(self, text: str, element: str, lanes: int) -> Value:
        self._count += 1
        self._lines.append(f"%v{self._count} = {text}")
        return Value(f"%v{self._count}", element, lanes)

    def _cast(self, how: str, x: Value, element: str, lanes: int | None = None) -> Value:
        lanes = lanes or x.lanes
        return self._emit(f"{how} {x} to {_type(element, lanes)}", element, lanes)

    def _with(self, operation: str, x: Value, number: int) -> Value:
        return self._emit(f"{operation} {x}, {_constant(number, x.element, x.lanes).name}", *x[1:])

    def _call(self, name: str, args: list[Value], lanes: int, flags: str = "") -> Value:
        last = args[-1]
        result = _type(last.element, lanes)
        function = f"@llvm.{name}.{f'v{last.lanes}' * (last.lanes > 1)}{_SUFFIXES[last.element]}"
        self._declarations.add(f"declare {result} {function}({', '.join(arg.type for arg in args)})")
        return self._emit(
            f"call {flags} {result} {function}({', '.join(map(str, args))})", last.element, lanes
        )

    def _widen(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        vector = _type(x.element, lanes)
        one = self._emit(f"insertelement {vector} poison, {x}, i64 0", x.element, lanes)
        return self._emit(f"shufflevector {one}, {vector} poison, <{lanes} x i32> zeroinitializer", *one[1:])

    def _lane_numbers(self, first: Value) -> Value:
        lanes = ", ".join(f"i32 {lane}" for lane in range(self._lanes))
        return self._emit(f"add {self._widen(first, self._lanes)}, <{lanes}>", "i32", self._lanes)

    def _instruction(self, step: Instruction, args: list[Value]) -> Value:
        element = _TYPES[step.kind]
        match step.op:
            case "const":
                return _constant(step.value, element)
            case "scalar":
                address = self._emit(f"getelementptr i32, ptr %scalars, i64 {step.value}", "ptr", 1)
                return self._emit(f"load {element}, {address}", element, 1)
            case "position":
                at = self._cast("trunc", Value("%at", "i64", 1), "i32")
                return self._lane_numbers(self._emit(f"add {at}, %first", "i32", 1))
            case "load":
                return self._load(step.value)
            case "store":
                return self._store(step.value, *args)
            case "sum":
                return self._sum(step.value, self._widen(args[0], self._lanes))
            case "block_max":
                return self._call("vector.reduce.smax", [self._widen(args[0], self._lanes)], 1)
        lanes = max(arg.lanes for arg in args)
        return self._operation(step.op, element, [self._widen(arg, lanes) for arg in args])

    def _operation(self, op: str, element: str, args: list[Value]) -> Value:
        x, lanes = args[0], args[0].lanes
        if op in _CASTS:
            return self._cast(_CASTS[op], x, element)
        if op in _INTRINSICS:
            return self._call(_INTRINSICS[op], args, lanes)
        if op == "where":
            return self._emit(f"select {', '.join(map(str, args))}", element, lanes)
        if op == "sign":
            zero = _constant(0, "float", lanes)
            nonzero = self._emit(f"fcmp one {x}, {zero.name}", "i1", lanes)
            one = self._call("copysign", [_constant(1, "float", lanes), x], lanes)
            return self._operation("where", element, [nonzero, one, zero])
        if op in _COMPARISONS:
            name = f"fcmp {_COMPARISONS[op][0]}" if x.element == "float" else f"icmp {_COMPARISONS[op][1]}"
        else:
            name = op if op in _BITWISE else _BINARY[element][op]
        return self._emit(f"{name} {x}, {args[1].name}", element, lanes)

    def _address(self, index: int) -> tuple[Value, int]:
        """Where the operand's entries for this vector are, and how many there are."""
        operand = self._kernel.operands[index]
        if not is_vector(operand):
            return Value(f"%a{index}", "ptr", 1), 1
        lanes = self._lanes // operand.span
        vector = self._emit(f"udiv exact i64 %at, {self._lanes}", "i64", 1)
        offset = self._with("mul", vector, lanes * BITS[operand.dtype] // 8)
        return self._emit(f"getelementptr i8, ptr %a{index}, {offset}", "ptr", 1), lanes

    def _load(self, index: int) -> Value:
        operand = self._kernel.operands[index]
        address, lanes = self._address(index)
        if operand.access is Access.EACH and lanes > 1:
            for line in range(0, lanes * BITS[operand.dtype] // 8, 64):
                ahead = self._emit(f"getelementptr i8, {address}, i64 {_PREFETCH_BYTES + line}", "ptr", 1)
                self._lines.append(f"call void @llvm.prefetch.p0({ahead}, i32 0, i32 3, i32 1)")
        if operand.dtype == "uint4":
            packed = self._emit(f"load <{lanes // 2} x i8>, {address}, align 1", "i8", lanes // 2)
            pairs = self._cast("zext", packed, "i16")
            spread = self._emit(f"or {pairs}, {self._with('shl', pairs, 4).name}", *pairs[1:])
            return self._cast(
                "zext", self._cast("bitcast", self._with("and", spread, 0x0F0F), "i8", lanes), "i32"
            )
        element = _STORED_TYPES[operand.dtype]
        raw = self._emit(f"load {_type(element, lanes)}, {address}, align 1", element, lanes)
        match operand.dtype:
            case "bfloat16":
                return self._cast("bitcast", self._with("shl", self._cast("zext", raw, "i32"), 16), "float")
            case "float16":
                return self._cast("fpext", raw, "float")
            case "int8" | "uint8":
                return self._cast("sext" if operand.dtype == "int8" else "zext", raw, "i32")
        return raw

    def _store(self, index: int, x: Value) -> Value:
        address, lanes = self._address(index)
        x = self._widen(x, lanes)
        match self._kernel.operands[index].dtype:
            case "bfloat16":
                x = self._cast("trunc", self._with("lshr", self._cast("bitcast", x, "i32"), 16), "i16")
            case "float16":
                x = self._cast("fptrunc", x, "half")
            case "int8" | "uint8":
                x = self._cast("trunc", x, "i8")
            case "uint4":
                pairs = self._cast("bitcast", self._cast("trunc", x, "i8"), "i16", lanes // 2)
                packed = self._emit(f"or {pairs}, {self._with('lshr', pairs, 4).name}", *pairs[1:])
                x = self._cast("trunc", packed, "i8")
        self._lines.append(f"store {x}, {address}, align 1")
        return x

    def _add_to(self, address: Value, x: Value) -> Value:
        old = self._emit(f"load {x.type}, {address}, align 4", "float", x.lanes)
        new = self._operation("add", "float", [old, x])
        self._lines.append(f"store {new}, {address}, align 4")
        return new

    def _sum(self, index: int, x: Value) -> Value:
        address, _ = self._address(index)
        if self._kernel.operands[index].access is Access.COLUMN:
            return self._add_to(address, x)
        self._entry += [f"%sum{index} = alloca {x.type}", f"store {x.type} zeroinitializer, ptr %sum{index}"]
        passed = self._lane_numbers(self._cast("trunc", Value("%at", "i64", 1), "i32"))
        count = self._widen(self._cast("trunc", Value("%count", "i64", 1), "i32"), self._lanes)
        inside = self._emit(f"icmp slt {passed}, {count.name}", "i1", self._lanes)
        kept = self._operation("where", "float", [inside, x, _constant(0, "float", self._lanes)])
        running = self._add_to(Value(f"%sum{index}", "ptr", 1), kept)
        self._lines = self._exit
        self._add_to(
            address, self._call("vector.reduce.fadd", [_constant(0, "float"), running], 1, "reassoc")
        )
        self._lines = self._loop
        return running
