"""Prints the inner loop: a kernel's instructions over a span of one row, a vector at a time."""

from collections.abc import Sequence

from ravine._backends.llvm.branches import Branches
from ravine._backends.llvm.builder import Builder, Value, constant, integers
from ravine._backends.llvm.memory import Memory
from ravine._expressions.kernel import BLOCK_OPERATIONS, Access, Instruction, Kernel

_TYPES = {"float": "float", "int": "i32", "bool": "i1"}
# No fused multiply-add: it would save 4% of a quantized step, and back ends could no longer be checked bit
# for bit.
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
    early = {number for number, step in enumerate(instructions) if step.op in (*BLOCK_OPERATIONS, "load")}
    for number in reversed(range(len(instructions))):
        early.update(instructions[number].args if number in early else ())
    late: set[int] = set()
    for number, step in enumerate(instructions):
        if any(arg in late or instructions[arg].op in BLOCK_OPERATIONS for arg in step.args):
            late.add(number)
    return sorted(range(len(instructions)), key=lambda number: (number in late, number not in early))


class SpanPrinter:
    """`@span` takes a pointer for each operand, the scalars, a count of vectors, the first position,
    and how many elements of each vector count in sums and block maxima."""

    def __init__(self, kernel: Kernel, lanes: int, has_tails: bool) -> None:
        self._kernel, self._lanes, self._has_tails = kernel, lanes, has_tails
        self._build = Builder()
        self._memory = Memory(self._build, kernel, lanes)
        self._entry: list[str] = []
        self._values: dict[int, Value] = {}
        self._branches = Branches(kernel)
        self._running_sums: dict[int, Value] = {}

    def text(self) -> str:
        build = self._build
        for number in _order(self._kernel.instructions):
            if number not in self._branches.in_arms:
                self._value(number)
        build.lines += [
            "br label %again",
            "again:",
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
                "%vector = phi i64 [0, %entry], [%next, %again]",
                *build.lines,
                "ret void",
                "}",
                '!0 = !{!"branch_weights", i32 1, i32 100}',
            ]
        )

    def _value(self, number: int) -> Value:
        if number not in self._values:
            step = self._kernel.instructions[number]
            if number in self._branches.choices:
                self._branch(step.args[0])
            else:
                self._values[number] = self._instruction(step, list(map(self._value, step.args)))
        return self._values[number]

    def _branch(self, condition: int) -> None:
        """Works out only the side that this block takes, for all the choices that have this condition."""
        build, branches, code = self._build, self._branches, self._kernel.instructions
        choices = [number for number in branches.choices if code[number].args[0] == condition]
        for number in branches.needed_before(condition):
            self._value(number)
        label, sides = f"choice{condition}", []
        build.lines.append(f"br {self._value(condition)}, label %{label}.1, label %{label}.2, !prof !0")
        for side in (1, 2):
            build.lines.append(f"{label}.{side}:")
            sides.append(
                [
                    build.widen(self._value(code[n].args[side]), 1 if n in branches.uniform else self._lanes)
                    for n in choices
                ]
            )
            build.lines.append(f"br label %{label}")
        build.lines.append(f"{label}:")
        for number, taken, other in zip(choices, *sides, strict=True):
            phi = f"phi {taken.type} [{taken.name}, %{label}.1], [{other.name}, %{label}.2]"
            self._values[number] = build.emit(phi, taken.element, taken.lanes)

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
                return build.call("vector.reduce.smax", [self._counted(args[0])], 1)
            case "block_count":
                mask = build.emit(f"bitcast {self._counted(args[0])} to i{self._lanes}", f"i{self._lanes}")
                return build.call("ctpop", [build.cast("zext", mask, "i32")], 1)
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

    def _counted(self, x: Value) -> Value:
        """Zero in the lanes past the end of a row."""
        build, x = self._build, self._build.widen(x, self._lanes)
        if not self._has_tails:
            return x
        counted = build.widen(Value("%counted", "i32"), self._lanes)
        counts = build.binary("icmp slt", integers(self._memory.order), counted, "i1")
        return build.select(counts, x, constant(0, x.element, self._lanes))

    def _add_to(self, index: int, x: Value) -> Value:
        self._memory.store(index, self._build.binary("fadd", self._memory.load(index), x))
        return x

    def _sum(self, index: int, x: Value) -> Value:
        if self._kernel.operands[index].access is Access.COLUMN:
            return self._add_to(index, x)
        build, slot = self._build, Value(f"%sum{index}", "ptr")
        self._entry += [f"{slot.name} = alloca {x.type}", f"store {x.type} zeroinitializer, {slot}"]
        term = self._counted(x)
        self._running_sums[index] = build.binary("fadd", build.load(slot, "float", self._lanes), term)
        build.store(slot, self._running_sums[index])
        return x
