"""Kernels compiled for GPUs that need not be present."""

import re
import subprocess

import pytest
from marks import each_pairing
from table import RULES, STORAGES, params_of, weights

from ravine._expressions.kernel import Access

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from ravine._backends.triton import build, source  # noqa: E402

TUNING = source.Tuning()
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def kernels(name, storage):
    dtype, formats = STORAGES[storage]
    optimizer = RULES[name].build(weights([(64, 64)], dtype), **formats)
    program = optimizer._layout(params_of(optimizer)[0], optimizer.param_groups[0]).program
    return list(dict.fromkeys(stage.kernel for stage in program.stages))


def compiled(kernel, target, widths=None):
    widest = source.STRIP if source.has_rows(kernel) else TUNING.patch
    return build.binary(source.source(kernel, widths or (widest,), TUNING.patch), TARGETS[target], TUNING)


def assert_spills_nothing(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"]


def assert_wide_accesses(kernel, ptx):
    """A thread takes 8 neighbours: two 128-bit accesses of an fp32 array, or one of a 16-bit array."""
    needed = {"float32": 2, "bfloat16": 1, "float16": 1}
    for op, instruction in (("load", "ld"), ("store", "st")):
        operands = [kernel.operands[index] for index in kernel.targets(op)]
        expected = sum(needed.get(each.dtype, 0) for each in operands if each[1:] == (Access.EACH, 1))
        if (
            op == "load" and kernel.gradient is not None
        ):  # also the vectors after its own, in case it is unaligned
            expected += needed[kernel.operands[kernel.gradient].dtype]
        assert len(re.findall(rf"{instruction}\.global\.(?:v4\.[bf]32|v2\.b64)", ptx)) >= expected


@pytest.mark.sampled(11)
@pytest.mark.parametrize("target", TARGETS)
@each_pairing(1)
def test_kernels_compile(name, storage, target, tmp_path):
    for kernel in kernels(name, storage):
        binary = compiled(kernel, target)
        if target == "gfx942":
            assert binary.asm["hsaco"].startswith(b"\x7fELF")
            assert "atomic" not in binary.asm["amdgcn"]
            continue
        ptx = binary.asm["ptx"]
        assert not re.search(r"\b(atom|red)\.|\bfma\.|\.f64|\.approx|\.ftz", ptx)
        if target == "sm_90":
            assert_wide_accesses(kernel, ptx)
            assert_spills_nothing(binary, tmp_path)


@pytest.mark.exhaustive
def test_a_kernel_with_a_path_for_every_width_spills_nothing(tmp_path):
    (kernel,) = kernels("AdamW", "bf16-8bit")
    assert {operand.dtype for operand in kernel.operands} == {"bfloat16", "int8", "uint8"}
    assert_spills_nothing(compiled(kernel, "sm_90", (32, 64, source.STRIP, TUNING.patch)), tmp_path)
