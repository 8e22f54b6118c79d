"""Translates a PTX kernel to the C function that one thread runs."""

import re

from ptx.operations import arithmetic, c_type, comparison, conversion, packed, width, written

_STATEMENT = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_LANE = "(thread->index % WARP)"
_SPECIAL = {"%tid.x": "thread->index", "%ctaid.x": "thread->block", "%laneid": _LANE, "global_smem": "0"}
_SHUFFLES = {"bfly": _LANE + " ^ {0}", "idx": "{0}"}


def _statements(ptx):
    body = re.sub(r"//.*|^\s*\.(loc|pragma)\b.*", "", ptx[ptx.index(".entry") :], flags=re.MULTILINE)
    body = re.split(r"\.file|\.section", body[body.index("{") :])[0]
    for statement in re.sub(r"(?m)^\s*([$\w]+):", r"label \1;", body).replace("$", "").split(";"):
        statement = " ".join(statement.split()).lstrip("{} ")
        if statement and not statement.startswith(".reg"):
            yield statement


def _elements(operand):
    return operand.strip("{} ").replace(" ", "").split(",")


class Translation:
    """`source` defines `kernel`, which needs `len(registers)` registers.

    An instruction that is not plain arithmetic has a method of its name, which gives C statements.
    """

    def __init__(self, ptx):
        self.registers, self._waits, self._jump_tables, self._last_label = {}, 0, {}, None
        lines = list(map(self._translated, _statements(ptx)))
        resumes = [f"case {number}: goto resume{number};" for number in range(1, self._waits + 1)]
        self.source = "\n".join(
            [
                '#include <math.h>\n#include "machine.h"',
                "State kernel(Thread *thread) {\nregister u64 *r = thread->registers;",
                *("switch (thread->resume) {", *resumes, "}"),
                *lines,
                "return DONE;\n}",
            ]
        )

    def _translated(self, statement):
        negation, guard, opcode, rest = _STATEMENT.fullmatch(statement).groups()
        words = opcode.strip(".").split(".")
        try:
            code = getattr(self, f"_do_{words[0]}", self._arithmetic)(words, *_OPERAND.findall(rest))
        except (LookupError, TypeError) as error:
            raise NotImplementedError(f"the emulator lacks `{statement}`") from error
        return f"if ({negation}{self._bits(guard)}) {{ {code} }}" if guard else code

    def _bits(self, operand):
        if operand in _SPECIAL:
            return f"(u64){_SPECIAL[operand]}"
        if re.fullmatch(r"0[fF]\w{8}", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?\d\w*", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        if not re.fullmatch(r"%?\w+", operand):
            raise KeyError(operand)
        return f"r[{self.registers.setdefault(operand, len(self.registers))}]"

    def _set(self, register, value):
        return f"{self._bits(register)} = {value};"

    def _address(self, operand):
        return " + ".join(map(self._bits, operand.strip("[] ").replace(" ", "").split("+")))

    def _memory(self, words, address, count):
        kind = words[-1]
        if "param" in words:
            number = re.fullmatch(r"\[\w+_(\d+)\]", address)[1]
            return f"{c_type(kind)} *place = thread->parameters[{number}];"
        space = next(filter({"global", "shared"}.__contains__, re.split(r"\W+", ".".join(words))), None)
        if space is None:
            raise KeyError(words)
        return (
            f"{c_type(kind)} *place = {space}_memory({self._address(address)}, {count * width(kind) // 8});"
        )

    def _wait(self, state):
        self._waits += 1
        return f"thread->resume = {self._waits}; return {state}; resume{self._waits}:;"

    def _exchange(self, value):
        return f"thread->offered = {value}; {self._wait('AT_EXCHANGE')}"

    def _arithmetic(self, words, result, *sources):
        return self._set(result, arithmetic(words, list(map(self._bits, sources))))

    def _do_setp(self, words, result, *sources):
        return self._set(result, comparison(words, list(map(self._bits, sources))))

    def _do_cvt(self, words, result, *sources):
        return self._set(result, conversion(words, list(map(self._bits, sources))))

    def _do_selp(self, words, result, if_true, if_false, condition):
        return self._set(result, "{} ? {} : {}".format(*map(self._bits, (condition, if_true, if_false))))

    def _do_mov(self, words, result, source):
        results, sources, bits = _elements(result), _elements(source), width(words[-1])
        whole = packed(map(self._bits, sources), bits // len(sources))
        part = bits // len(results)
        parts = (
            self._set(each, written(f"b{part}", f"whole >> {part * n}")) for n, each in enumerate(results)
        )
        return f"{{ u64 whole = {whole}; {' '.join(parts)} }}"

    def _do_ld(self, words, results, address):
        loads = [self._set(each, f"place[{n}]") for n, each in enumerate(_elements(results))]
        return f"{{ {self._memory(words, address, len(loads))} {' '.join(loads)} }}"

    def _do_st(self, words, address, sources):
        stores = [f"place[{n}] = {self._bits(each)};" for n, each in enumerate(_elements(sources))]
        return f"{{ {self._memory(words, address, len(stores))} {' '.join(stores)} }}"

    def _matrix_words(self, words, address, registers):
        """Eight lanes give the addresses of a matrix's rows. Four share a row, or with `trans` a column."""
        if "b16" not in words:
            raise KeyError(words)
        cells = [(f"{_LANE} / 4", f"{_LANE} % 4 * 2 + {half}") for half in (0, 1)]
        cells = [cell[::-1] for cell in cells] if "trans" in words else cells
        places = [
            [f"((u16 *)shared_memory(thread->exchanged[{8 * n} + {row}], 16))[{at}]" for row, at in cells]
            for n in range(len(_elements(registers)))
        ]
        return self._exchange(self._address(address)), zip(_elements(registers), places, strict=True)

    def _do_ldmatrix(self, words, results, address):
        exchange, pairs = self._matrix_words(words, address, results)
        return exchange + " ".join(self._set(each, packed(halves, 16)) for each, halves in pairs)

    def _do_stmatrix(self, words, address, sources):
        exchange, pairs = self._matrix_words(words, address, sources)
        return exchange + " ".join(
            f"{low} = {self._bits(each)}; {high} = {self._bits(each)} >> 16;" for each, (low, high) in pairs
        )

    def _do_shfl(self, words, result, source, lane, clamp, members):
        if int(clamp, 0) != 31:
            raise KeyError(clamp)
        other = _SHUFFLES[words[2]].format(self._bits(lane))
        return self._exchange(self._bits(source)) + self._set(result, f"thread->exchanged[({other}) % WARP]")

    def _do_redux(self, words, result, source, members):
        mask, combined = self._bits(members), arithmetic(words[2:], ["total", "(u64)thread->exchanged[lane]"])
        return (
            f"{self._exchange(self._bits(source))}"
            f'if (!({mask} >> {_LANE} & 1)) fail("a lane is outside its own mask");'
            "{ u64 total = thread->offered; for (u32 lane = 0; lane < WARP; lane++)"
            f" if (lane != {_LANE} && {mask} >> lane & 1) total = {combined}; {self._set(result, 'total')} }}"
        )

    def _do_bar(self, words, _):
        return self._exchange(0) if "warp" in words else self._wait("AT_BARRIER")

    _do_barrier = _do_bar

    def _do_label(self, words, name):
        self._last_label = name
        return f"{name}:;"

    def _do_bra(self, words, label):
        return f"goto {label};"

    def _do_branchtargets(self, words, *labels):
        self._jump_tables[self._last_label] = labels
        return ""

    def _do_brx(self, words, index, table):
        cases = " ".join(f"case {n}: goto {label};" for n, label in enumerate(self._jump_tables[table]))
        return f'switch ((u32){self._bits(index)}) {{ {cases} default: fail("a jump outside its table"); }}'

    def _do_ret(self, words):
        return "return DONE;"
