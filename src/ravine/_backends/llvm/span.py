"""Prints the inner loop: a kernel's instructions over a span of one row, a vector at a time."""

from collections.abc import Sequence

from ravine._backends.llvm.builder import Builder, Value, constant, integers
from ravine._backends.llvm.memory import Memory
from ravine._expressions.kernel import Access, Instruction, Kernel

_TYPES = {"float": "float", "int": "i32", "bool": "i1"}
# No fast-math flags and no fused multiply-add: every back end and processor rounds alike.
_FLOAT_OPERATIONS = {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"},
    **{"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"},
}
_INTEGER_OPERATIONS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{"mod": "urem", "shr": "lshr", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"},
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "max": "smax", "min": "smin"}
_CASTS = {"to_bits": "bitcast", "from_bits": "bitcast", "to_int": "fptosi", "to_float": "sitofp"}


def _order(instructions: Sequence[Instruction]) -> list[int]:
    """A block's maximum takes long to arrive, so the work that needs none goes between it and its users."""
    early = {number for number, step in enumerate(instructions) if step.op in ("block_max", "load")}
    for number in reversed(range(len(instructions))):
        early.update(instructions[number].args if number in early else ())
    late: set[int] = set()
    for number, step in enumerate(instructions):
        if any(arg in late or instructions[arg].op == "block_max" for arg in step.args):
            late.add(number)
    return sorted(range(len(instructions)), key=lambda number: (number in late, number not in early))


class SpanPrinter:
    """`@span` takes a pointer for each operand, the scalars, a count of vectors, the first position,
    and how many elements of each vector count in the sums."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self._kernel, self._lanes = kernel, lanes
        self._build = Builder()
        self._memory = Memory(self._build, kernel, lanes)
        self._entry: list[str] = []
        self._running_sums: dict[int, Value] = {}

    def text(self) -> str:
        build = self._build
        values: dict[int, Value] = {}
        for number in _order(self._kernel.instructions):
            step = self._kernel.instructions[number]
            values[number] = self._instruction(step, [values[arg] for arg in step.args])
        build.lines += [
            "%next = add nuw i64 %vector, 1",
            "%more = icmp ult i64 %next, %vectors",
            "br i1 %more, label %loop, label %exit",
            "exit:",
        ]
        for index, running in self._running_sums.items():
            self._add_to(
                index, build.call("vector.reduce.fadd", [constant(0, "float"), running], 1, "reassoc")
            )
        pointers = "".join(f"ptr noalias %a{index}, " for index in range(len(self._kernel.operands)))
        arguments = f"{pointers}ptr noalias %scalars, i64 %vectors, i32 %first, i32 %counted"
        return "\n".join(
            [
                *sorted(build.declarations),
                f"define internal void @span({arguments}) #0 {{",
                "entry:",
                *self._entry,
                "br label %loop",
                "loop:",
                "%vector = phi i64 [0, %entry], [%next, %loop]",
                *build.lines,
                "ret void",
                "}",
            ]
        )

    def _instruction(self, step: Instruction, args: list[Value]) -> Value:
        build, element = self._build, _TYPES[step.kind]
        match step.op:
            case "const":
                return constant(step.value, element)
            case "scalar":
                return build.load(
                    build.offset(Value("%scalars", "ptr"), constant(4 * step.value, "i64")), element
                )
            case "position":
                passed = build.binary("mul", build.cast("trunc", Value("%vector", "i64"), "i32"), self._lanes)
                first = build.widen(build.binary("add", passed, Value("%first", "i32")), self._lanes)
                return build.binary("add", first, integers(self._memory.order))
            case "load":
                return self._memory.load(step.value)
            case "store":
                self._memory.store(step.value, args[0])
                return args[0]
            case "sum":
                return self._sum(step.value, build.widen(args[0], self._lanes))
            case "block_max":
                return build.call("vector.reduce.smax", [build.widen(args[0], self._lanes)], 1)
        lanes = max(arg.lanes for arg in args)
        return self._operation(step.op, element, [build.widen(arg, lanes) for arg in args])

    def _operation(self, op: str, element: str, args: list[Value]) -> Value:
        build, x = self._build, args[0]
        if op in _CASTS:
            return build.cast(_CASTS[op], x, element)
        if op in _INTRINSICS:
            return build.call(_INTRINSICS[op], args, x.lanes)
        if op == "where":
            return build.select(*args)
        if op == "sign":
            one = build.call("copysign", [constant(1, "float", x.lanes), x], x.lanes)
            return build.select(build.binary("fcmp one", x, 0, "i1"), one, constant(0, "float", x.lanes))
        operations = _FLOAT_OPERATIONS if x.element == "float" else _INTEGER_OPERATIONS
        return build.binary(operations[op], x, args[1], element)

    def _add_to(self, index: int, x: Value) -> Value:
        self._memory.store(index, self._build.binary("fadd", self._memory.load(index), x))
        return x

    def _sum(self, index: int, x: Value) -> Value:
        if self._kernel.operands[index].access is Access.COLUMN:
            return self._add_to(index, x)
        build, slot = self._build, Value(f"%sum{index}", "ptr")
        self._entry += [f"{slot.name} = alloca {x.type}", f"store {x.type} zeroinitializer, {slot}"]
        counted = build.widen(Value("%counted", "i32"), self._lanes)
        counts = build.binary("icmp slt", integers(self._memory.order), counted, "i1")
        term = build.select(counts, x, constant(0, "float", self._lanes))
        self._running_sums[index] = build.binary("fadd", build.load(slot, "float", self._lanes), term)
        build.store(slot, self._running_sums[index])
        return x
