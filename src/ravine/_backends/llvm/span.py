"""Prints the inner loops: a kernel's instructions over a span of one row, a vector at a time."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from ravine._backends.llvm.builder import TYPES, Builder, Value, constant, integers
from ravine._backends.llvm.memory import Memory
from ravine._backends.llvm.schedule import BEFORE_THE_LOOPS, Schedule
from ravine._backends.llvm.shuffles import reduced
from ravine._compiler.kernel import BLOCK_OPERATIONS, Access, Instruction, Kernel, Level

# Blocks in a group. More hide more of the wait between phases, but are wasted on a row that ends sooner.
_GROUP, _GROUP_IN_ROWS, _GROUP_IN_SHORT_ROWS = 32, 16, 2
_MOST_BLOCKS_IN_SHORT_ROWS, _SCALES_AHEAD = 4, 96
_BYTES = {"float": 4, "i32": 4, "i16": 2, "i1": 1}
_FIRST, _GROUP_START = Value("%first", "i32"), Value("%group", "i64")


def span_text(kernel: Kernel, lanes: int, has_tails: bool, has_avx512: bool) -> str:
    """`@span` takes a pointer for each operand, the scalars, a count of vectors, the first position, and how
    many elements of each vector count in sums and block maxima. A vector is a block, if there are any."""
    build, pointers = Builder(), "".join(f"ptr noalias %a{index}, " for index in range(len(kernel.operands)))
    arguments = f"{pointers}ptr noalias %scalars, i64 %vectors, i32 %first, i32 %counted"

    def function(name: str, group: int) -> str:
        body = _Printer(kernel, build, lanes, group, has_tails, has_avx512).body()
        return f"define internal void @{name}({arguments}) #0 {{\n{body}\n}}"

    if kernel.block > 1 and kernel.has_rows:
        functions = f"""{function("long", _GROUP_IN_ROWS)}
{function("short", _GROUP_IN_SHORT_ROWS)}
define internal void @span({arguments}) alwaysinline {{
%is_short = icmp ule i64 %vectors, {_MOST_BLOCKS_IN_SHORT_ROWS}
%loops = select i1 %is_short, ptr @short, ptr @long
call void %loops({arguments})
ret void
}}"""
    else:
        functions = function("span", _GROUP)
    return "\n".join([*sorted(build.declarations), functions, '!0 = !{!"branch_weights", i32 1, i32 100}'])


class _Printer:
    def __init__(
        self, kernel: Kernel, build: Builder, lanes: int, group: int, has_tails: bool, has_avx512: bool
    ) -> None:
        self._kernel, self._lanes, self._group, self._has_tails = kernel, lanes, group, has_tails
        self._build, self._schedule = build, Schedule(kernel)
        self._memory = Memory(self._build, kernel, lanes, has_avx512)
        self._lines: dict[int, list[str]] = defaultdict(list)  # by phase
        self._phase = BEFORE_THE_LOOPS
        self._values: dict[tuple[int, int], Value] = {}  # by instruction and phase
        self._planes: dict[Instruction, list[Value]] = {}
        self._scales: dict[str, dict[int, Value]] = {"load": {}, "store": {}}  # buffers, by operand
        self._running_sums: dict[int, Value] = {}

    def body(self) -> str:
        build, phases = self._build, self._schedule.phases
        for number in sorted(range(len(phases)), key=phases.__getitem__):
            if number not in self._schedule.sides:
                with self._in(phases[number]):
                    self._value(number)
        with self._in(end := max(phases) + 2):
            for index, slot in self._running_sums.items():
                terms = [constant(0, "float"), build.load(slot, "float", self._lanes)]
                self._add_to(index, build.call("vector.reduce.fadd", terms, 1, "reassoc"))
        longest = self._group if self._kernel.block > 1 else "%vectors"
        return "\n".join(
            [
                *("entry:", *self._lines[BEFORE_THE_LOOPS], "br label %each_group", "each_group:"),
                "%group = phi i64 [0, %entry], [%next_group, %group_done]",
                "%left = sub i64 %vectors, %group",
                f"%count = call i64 @llvm.umin.i64(i64 %left, i64 {longest})",
                *self._copy_scales("load"),
                *(line for phase in range(end - 1) for line in self._phase_lines(phase)),
                *self._copy_scales("store"),
                *("br label %group_done", "group_done:", f"%next_group = add i64 %group, {longest}"),
                "%more = icmp ult i64 %next_group, %vectors",
                "br i1 %more, label %each_group, label %exit",
                *("exit:", *self._lines[end], "ret void"),
            ]
        )

    def _phase_lines(self, phase: int) -> list[str]:
        if phase % 2 == 0:
            return self._lines[phase]
        return [
            *(f"br label %before{phase}", f"before{phase}:", f"br label %loop{phase}", f"loop{phase}:"),
            f"%index{phase} = phi i64 [0, %before{phase}], [%next{phase}, %again{phase}]",
            f"%vector{phase} = add nuw i64 %group, %index{phase}",
            *self._lines[phase],
            *(f"br label %again{phase}", f"again{phase}:", f"%next{phase} = add nuw i64 %index{phase}, 1"),
            f"%more{phase} = icmp ult i64 %next{phase}, %count",
            *(f"br i1 %more{phase}, label %loop{phase}, label %after{phase}", f"after{phase}:"),
        ]

    @contextlib.contextmanager
    def _in(self, phase: int) -> Iterator[None]:
        before, self._phase, self._build.lines = self._phase, phase, self._lines[phase]
        yield
        self._phase, self._build.lines = before, self._lines[before]

    @property
    def _vector(self) -> Value:
        return Value(f"%vector{self._phase}", "i64")

    def _buffer(self, size: int) -> Value:
        with self._in(BEFORE_THE_LOOPS):
            return self._build.emit(f"alloca [{size} x i8], align 64", "ptr")

    def _slot(self, buffer: Value, size: int) -> Value:
        """This vector's, among those of the group."""
        return self._build.offset(buffer, Value(f"%index{self._phase}", "i64"), size)

    def _value(self, number: int) -> Value:
        """As the current phase sees it."""
        step, made_in = self._kernel.instructions[number], self._schedule.phases[number]
        phase = self._phase if self._phase % 2 and made_in != BEFORE_THE_LOOPS else made_in
        if (number, phase) not in self._values:
            if phase != made_in:
                value = self._passed_on(self._values[number, made_in], made_in)
            else:
                value = self._branch(step) if number in self._schedule.branches else self._instruction(number)
            self._values[number, phase] = value
        return self._values[number, phase]

    def _passed_on(self, x: Value, phase: int) -> Value:
        """Through a buffer. A load spreads a block's value over a vector for free, if it has 32 bits."""
        build, size = self._build, _BYTES[x.element] * x.lanes if phase % 2 else 4
        buffer = self._buffer(size * self._group)
        with self._in(phase):
            if phase % 2:
                build.store(self._slot(buffer, size), x)
            else:
                words = x if x.element == "float" else build.cast("zext", x, "i32")
                build.store(buffer, build.binary("mul", words, 0x10001) if x.element == "i16" else words)
        if phase % 2:
            return build.load(self._slot(buffer, size), x.element, x.lanes)
        word = build.load(self._slot(buffer, size), words.element)
        if x.element == "i16":
            return build.regrouped(build.widen(word, self._lanes // 2), "i16", self._lanes)
        return build.cast("trunc", word, x.element)

    def _branch(self, step: Instruction) -> Value:
        build, label, sides = self._build, self._build.fresh_name(), []
        build.lines.append(f"br {self._value(step.args[0])}, label %{label}.1, label %{label}.2, !prof !0")
        for side in (1, 2):
            known = dict(self._values)
            build.lines.append(f"{label}.{side}:")
            x = build.widen(self._value(step.args[side]), self._lanes)
            build.lines += [f"br label %{label}.{side}.end", f"{label}.{side}.end:", f"br label %{label}"]
            sides.append(f"[{x.name}, %{label}.{side}.end]")
            self._values = known
        build.lines.append(f"{label}:")
        return build.emit(f"phi {x.type} {', '.join(sides)}", x.element, x.lanes)

    def _instruction(self, number: int) -> Value:
        build, step, level = self._build, self._kernel.instructions[number], self._schedule.levels[number]
        element, lanes = TYPES[step.kind], (1, self._group, self._lanes)[level]
        if step.op in BLOCK_OPERATIONS:
            return self._reduction(step)
        args = list(map(self._value, step.args))
        match step.op:
            case "const":
                return constant(step.value, element)
            case "scalar":
                return build.load(build.offset(Value("%scalars", "ptr"), step.value, 4), element)
            case "position":
                return self._positions(self._vector, self._memory.order)
            case "block_start":
                return self._positions(_GROUP_START, [block * self._lanes for block in range(self._group)])
            case "index_in_block":
                return integers(range(lanes), "i16")
            case "load" if level is Level.BLOCK:
                buffer = self._scales["load"][step.value] = self._buffer(2 * self._group)
                bits = self._memory.as_high_half(build.load(buffer, "i16", self._group), False)
                return build.cast("bitcast", bits, "float")
            case "store" if level is Level.BLOCK:
                buffer = self._scales["store"][step.value] = self._buffer(2 * self._group)
                bits = build.cast("bitcast", build.widen(args[0], self._group), "i32")
                build.store(buffer, self._memory.high_half(bits, False))
                return args[0]
            case "load":
                if (whole := step._replace(plane=0)) not in self._planes:
                    self._planes[whole] = self._memory.load(step.value, self._vector, step.kind)
                return self._planes[whole][step.plane]
            case "store":
                self._memory.store(step.value, self._vector, args)
                return args[0]
            case "sum":
                return self._sum(step.value, build.widen(args[0], lanes))
            case "high_half":
                return self._memory.high_half(build.widen(args[0], lanes), level is Level.ELEMENT)
            case "as_high_half":
                return self._memory.as_high_half(build.widen(args[0], lanes), level is Level.ELEMENT)
        return build.operation(step.op, element, [build.widen(arg, lanes) for arg in args])

    def _positions(self, vector: Value, offsets: list[int]) -> Value:
        build = self._build
        skipped = build.binary("mul", build.cast("trunc", vector, "i32"), self._lanes)
        first = build.binary("add", skipped, _FIRST)
        return build.binary("add", build.widen(first, len(offsets)), integers(offsets))

    def _copy_scales(self, op: str) -> list[str]:
        """Between the group's and their buffers. Its last blocks may lie past the end of the row."""
        build = self._build
        build.lines = [f"%{op}.size = mul i64 %count, 2"]
        build.lines.append(f"%{op}.is_short = icmp ult i64 %count, {self._group}")
        build.lines.append(f"br i1 %{op}.is_short, label %{op}.short, label %{op}.whole, !prof !0")
        for side, size in (("short", f"%{op}.size" if self._group > 2 else 2), ("whole", 2 * self._group)):
            build.lines.append(f"{op}.{side}:")
            for index, buffer in self._scales[op].items():
                stored = build.offset(Value(f"%a{index}", "ptr"), _GROUP_START, 2)
                if op == "load":
                    build.prefetch(build.offset(stored, _SCALES_AHEAD, 2))
                ends = f"{stored}, {buffer}" if op == "store" else f"{buffer}, {stored}"
                build.lines.append(f"call void @llvm.memcpy.p0.p0.i64({ends}, i64 {size}, i1 false)")
            build.lines.append(f"br label %{op}.done")
        return [*build.lines, f"{op}.done:"]

    def _reduction(self, step: Instruction) -> Value:
        build, op = self._build, "max" if step.op == "block_max" else "add"

        def combine(x: Value, y: Value) -> Value:
            return build.operation(op, x.element, [x, y])

        with self._in(self._phase - 1):
            x = self._counted(self._value(step.args[0]))
            x = build.cast("zext", x, "i32") if op == "add" else x
            while x.lanes > (square := min(self._group, 16)):
                x = combine(*build.halves(x))
            buffer = self._buffer(self._group * (size := square * _BYTES[x.element]))
            build.store(self._slot(buffer, size), x)
        results = []
        for start in range(0, self._group, square):
            places = (build.offset(buffer, start + block, size) for block in range(square))
            results.append(reduced(build, [build.load(at, x.element, square) for at in places], combine))
        while len(results) > 1:
            results = list(map(build.joined, results[::2], results[1::2]))
        return results[0]

    def _counted(self, x: Value) -> Value:
        """Zero in the lanes past the end of a row."""
        build, x = self._build, self._build.widen(x, self._lanes)
        if not self._has_tails:
            return x
        order = integers(range(self._lanes), "i16") if x.element == "i16" else integers(self._memory.order)
        counted = build.widen(build.cast("trunc", Value("%counted", "i32"), order.element), self._lanes)
        is_counted = build.binary("icmp slt", order, counted, "i1")
        return build.select(is_counted, x, constant(0, x.element, x.lanes))

    def _add_to(self, index: int, x: Value) -> Value:
        (old,) = self._memory.load(index, self._vector)
        self._memory.store(index, self._vector, [self._build.binary("fadd", old, x)])
        return x

    def _sum(self, index: int, x: Value) -> Value:
        if self._kernel.operands[index].access is Access.COLUMN:
            return self._add_to(index, x)
        build = self._build
        slot = self._running_sums[index] = self._buffer(4 * self._lanes)
        with self._in(BEFORE_THE_LOOPS):
            build.store(slot, constant(0, "float", self._lanes))
        build.store(slot, build.binary("fadd", build.load(slot, "float", self._lanes), self._counted(x)))
        return x
