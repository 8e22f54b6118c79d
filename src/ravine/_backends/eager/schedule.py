"""Turns a kernel into as few torch operations as give the same bits, and says where each may write."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ravine._backends.eager.operations import VIEWS, WRITERS
from ravine._compiler.expr import Kind
from ravine._compiler.kernel import BLOCK_OPERATIONS, Access, Instruction, Kernel, Operand


class Operation(NamedTuple):
    number: int
    instruction: Instruction
    spent: list[int]  # the arguments that nothing needs afterwards
    freed: list[tuple[int, Kind]]  # those of them whose memory can take another result
    fills_a_chunk: bool  # and can write that anywhere
    replaces: int | None  # a load that nothing needs afterwards, whose memory takes the result to be stored
    copies: bool  # a load that is still needed after its operand has been written


def _with_scaled_sums(code: Sequence[Instruction]) -> dict[int, Instruction]:
    """Makes `x + scalar * y` one operation, where nothing else needs the product."""
    uses = Counter(arg for step in code for arg in step.args)
    merged = dict(enumerate(code))

    def factors(number: int) -> tuple[int, ...] | None:
        step = code[number]
        if step.op != "mul" or uses[number] > 1:
            return None
        tensor, scalar = sorted(step.args, key=lambda arg: code[arg].op in ("const", "scalar"))
        return (tensor, scalar) if code[scalar].op in ("const", "scalar") else None

    for number, step in enumerate(code):
        if step.kind == "float" and step.op in ("add", "sub"):
            for other, product in (step.args, step.args[::-1])[: 2 if step.op == "add" else 1]:
                if pair := factors(product):
                    merged[number] = Instruction(f"{step.op}_scaled", "float", (other, *pair))
                    del merged[product]
                    break
    return merged


def _results_last(code: dict[int, Instruction]) -> dict[int, Instruction]:
    """What is only stored waits until the old value is no longer needed, so that it can take its place."""
    used = {arg for step in code.values() if step.op != "store" for arg in step.args}
    order = sorted(code, key=lambda n: code[n].op == "store" or (n not in used and code[n].op in WRITERS))
    numbers = {old: new for new, old in enumerate(order)}
    return {numbers[old]: code[old].renumbered(numbers) for old in order}


def instructions(kernel: Kernel) -> dict[int, Instruction]:
    return _results_last(_with_scaled_sums(kernel.instructions))


def operations(kernel: Kernel, code: dict[int, Instruction], reuses_memory: bool) -> Iterator[Operation]:
    owner: dict[int, int] = {}  # of a value's memory
    full: set[int] = set()
    for number, step in code.items():
        owner[number] = owner[step.args[0]] if step.op in VIEWS else number
        is_source = step.op == "position" or (step.op == "load" and kernel.operands[step.value].is_full_size)
        if is_source or (step.op not in BLOCK_OPERATIONS and full.intersection(step.args)):
            full.add(number)
    last_use = {arg: number for number, step in code.items() for arg in step.args}
    last_read = {owner[arg]: number for number, step in code.items() for arg in step.args}
    writers = {number for number in full if reuses_memory and code[number].op in WRITERS}

    loads = {step.value: number for number, step in code.items() if step.op == "load"}
    stores = {number: step for number, step in code.items() if step.op == "store" and step.value in loads}
    copied = {loads[s.value] for number, s in stores.items() if last_read[loads[s.value]] > number}
    replaced = {
        step.args[0]: loads[step.value]
        for step in stores.values()
        if step.args[0] in writers
        and kernel.operands[step.value] == Operand(kernel.precision, Access.EACH)
        and loads[step.value] < step.args[0]
        and last_read[loads[step.value]] <= step.args[0]
    }
    reusable = writers - replaced.keys() - {owner[n] for n in code if owner[n] != n}
    for number, step in code.items():
        if step.op not in ("const", "scalar"):
            spent = [arg for arg in set(step.args) - set(replaced.values()) if last_use[arg] == number]
            freed = [(arg, code[arg].kind) for arg in spent if arg in reusable]
            replaces = replaced.get(step.args[0] if step.op == "store" else number)
            if step.op == "store" and replaces != loads.get(step.value):
                replaces = None
            yield Operation(number, step, spent, freed, number in writers, replaces, number in copied)
