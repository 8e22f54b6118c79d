"""What a kernel costs on an NVIDIA GPU, which need not be present."""

import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from ravine._backends.triton import build
from ravine._backends.triton.source import Tuning, Variant
from ravine._compiler.expr import BITS
from ravine._compiler.kernel import Grid, Kernel

_OLDEST = 75  # that nvdisasm reads
_LINE = re.compile(r"^(\S+):$|^\s+/\*\w+\*/\s+(@\S+ )?\s*([\w.]+)(.*);", re.MULTILINE)


class Cost(NamedTuple):
    instructions: float | None  # for each element; None without a loop over vectors
    registers: int
    spilled: int


class Pass(NamedTuple):
    """One way through a loop. The least is the usual one: it calls no slow path, and skips no store."""

    calls: int = 0
    minus_stores: int = 0
    instructions: int = 0
    vector_bytes: int = 0  # loaded and stored, 64 bits or more at a time

    def after(self, op: str) -> "Pass":
        bits = re.match(r"(?:LDG|STG)\..*\b(64|128|256)\b", op)
        added = op.startswith("CALL"), -op.startswith("STG"), 1, int(bits[1]) // 8 if bits else 0
        return Pass(*map(sum, zip(self, added, strict=True)))


def passes(listing: str) -> Iterator[Pass]:
    """The usual pass of each loop in NVIDIA's machine code, as nvdisasm prints it."""
    labels: dict[str, int] = {}
    code: list[tuple[str, str | None, bool]] = []
    for label, guard, op, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
            continue
        # BRA.DIV is taken only by a warp that has diverged.
        jump = re.search(r"`\((.+)\)", operands) if op.startswith("BRA") and "DIV" not in op else None
        goes_on = bool(guard) or ("," in operands if jump else not op.startswith(("EXIT", "RET", "BRX")))
        code.append((op, jump[1] if jump else None, goes_on))
    for end, (last, head, _) in enumerate(code):
        if head is None or labels[head] > end:
            continue
        best = {labels[head]: Pass()}
        for place, (op, target, goes_on) in enumerate(code[labels[head] : end], labels[head]):
            for following in [place + 1] * goes_on + ([labels[target]] if target else []):
                if place in best and following > place:
                    way = best[place].after(op)
                    best[following] = min(way, best.get(following, way))
        if end in best:
            yield best[end].after(last)


def _output(tool: Any, *arguments: str | Path) -> str:
    return subprocess.run([tool.path, *arguments], capture_output=True, text=True, check=True).stdout


def _target(gpu: str) -> Any:
    """Asks the assembler first: for a GPU that it does not know, LLVM would abort the process."""
    number = int(gpu[3:]) if re.fullmatch(r"sm_[1-9][0-9]+", gpu) else 0
    if number < _OLDEST or f"'{gpu}'" not in _output(get_ptxas(number), "--help"):
        raise ValueError(f"Triton {triton.__version__} has no tools for {gpu!r}. Try sm_75 to sm_120.")
    return GPUTarget("cuda", number, 32)


def _per_element(variant: Variant, loop: Pass) -> float:
    """A compiler may unroll the loop, so the bytes that a pass moves tell how many elements it takes."""
    moved = variant.kernel.targets("load") + variant.kernel.targets("store")
    operands = [variant.kernel.operands[index] for index in moved]
    size = sum(BITS[operand.dtype] / 8 for operand in operands if operand.is_full_size)
    elements = 2.0 ** round(math.log2(loop.vector_bytes / size)) if size else 0
    return loop.instructions / max(elements, variant.run)


def _dump(binary: Any, tool: Any, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(binary.asm["cubin"])
        return _output(tool, option, cubin)


def resources(binary: Any) -> tuple[int, int]:
    """A thread's registers, and the bytes that it spills."""
    usage = dict(re.findall(r"(\w+):(\d+)", _dump(binary, triton.knobs.nvidia.cuobjdump, "-res-usage")))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


def compiled(widest: Variant, target: Any, tuning: Tuning) -> tuple[Variant, Any]:
    """The variant that `build.for_gpu` would settle on, and its binary."""
    for variant in widest.with_shorter_runs():
        if not resources(binary := build.binary(variant.source(), target, tuning))[1]:
            break
    return variant, binary


def cost(kernel: Kernel, grid: Grid, gpu: str, tuning: Tuning = Tuning()) -> Cost:  # noqa: B008
    """For a contiguous tensor with this grid. Only the aligned path has loops over vectors."""
    widest = Variant.for_grids(kernel, [grid._replace(taps=1)], tuning)
    variant, binary = compiled(widest, _target(gpu), tuning)
    loops = passes(_dump(binary, triton.knobs.nvidia.nvdisasm, "--print-code"))
    counts = [_per_element(variant, loop) for loop in loops if loop.vector_bytes]
    return Cost(min(counts, default=None), *resources(binary))
