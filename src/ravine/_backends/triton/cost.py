"""What a kernel costs on an NVIDIA GPU, which need not be present."""

import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from ravine._backends.triton import build, sass
from ravine._backends.triton.source import Tuning
from ravine._backends.triton.variant import Variant
from ravine._compiler.expr import BITS
from ravine._compiler.kernel import Grid, Kernel

_OLDEST = 75  # that nvdisasm reads


class Cost(NamedTuple):
    instructions: float | None  # for each element; None without a loop over vectors
    registers: int
    spilled: int


def _output(tool: Any, *arguments: str | Path) -> str:
    return subprocess.run([tool.path, *arguments], capture_output=True, text=True, check=True).stdout


def _target(gpu: str) -> Any:
    """Asks the assembler first: for a GPU that it does not know, LLVM would abort the process."""
    number = int(gpu[3:]) if re.fullmatch(r"sm_[1-9][0-9]+", gpu) else 0
    if number < _OLDEST or f"'{gpu}'" not in _output(get_ptxas(number), "--help"):
        raise ValueError(f"Triton {triton.__version__} has no tools for {gpu!r}. Try sm_75 to sm_120.")
    return GPUTarget("cuda", number, 32)


def _per_element(variant: Variant, loop: sass.Pass) -> float:
    """A compiler may unroll the loop, so the bytes that a pass moves tell how many elements it takes."""
    operands = [
        variant.kernel.operands[index] for op in ("load", "store") for index in variant.kernel.targets(op)
    ]
    size = sum(BITS[each.dtype] / 8 for each in operands if each.is_full_size)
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
    variant, binary = compiled(
        Variant.for_grids(kernel, [grid._replace(taps=1)], tuning), _target(gpu), tuning
    )
    loops = sass.passes(_dump(binary, triton.knobs.nvidia.nvdisasm, "--print-code"))
    counts = [_per_element(variant, loop) for loop in loops if loop.vector_bytes]
    return Cost(min(counts, default=None), *resources(binary))
