"""Kernels compiled for GPUs that need not be present."""

import re

import pytest
from marks import each_pairing
from table import RULES, STORAGES, params_of, weights

from ravine._expressions.kernel import Access, Grid

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from ravine._backends.triton import build, cost, source  # noqa: E402
from ravine._backends.triton.variant import Variant  # noqa: E402

TUNING = source.Tuning()
LARGE = Grid(1, 1, 1 << 20)
TARGETS = {
    **{f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 90, 100, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def kernels(name, storage):
    dtype, formats = STORAGES[storage]
    optimizer = RULES[name].build(weights([(64, 64)], dtype), **formats)
    program = optimizer._layout(params_of(optimizer)[0], optimizer.param_groups[0]).program
    return list(dict.fromkeys(stage.kernel for stage in program.stages))


def compiled(kernel, target, **fields):
    variant = Variant.for_grids(kernel, [LARGE], TUNING)._replace(**fields)
    return build.binary(variant.source(), TARGETS[target], TUNING)


def assert_spills_nothing(binary):
    assert cost.resources(binary)[1] == 0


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


@pytest.mark.sampled(13)
@pytest.mark.parametrize("target", TARGETS)
@each_pairing(1)
def test_kernels_compile(name, storage, target):
    for kernel in kernels(name, storage):
        binary = compiled(kernel, target)
        if target == "gfx942":
            assert binary.asm["hsaco"].startswith(b"\x7fELF")
            assert "atomic" not in binary.asm["amdgcn"]
            continue
        ptx = binary.asm["ptx"]
        assert not re.search(r"\b(atom|red)\.|\.f64", ptx)
        if all(operand.dtype == "float32" for operand in kernel.operands):
            assert not re.search(r"\.approx|\.full|\.ftz", ptx)
            # From sm_100 on, Triton 3.6 fuses although told not to.
            assert "fma." not in ptx or (TARGETS[target].arch >= 100 and triton.__version__.startswith("3.6"))
        if target == "sm_90":
            assert_wide_accesses(kernel, ptx)
            assert_spills_nothing(binary)


@pytest.mark.exhaustive
def test_a_kernel_with_a_path_for_every_width_spills_nothing():
    (kernel,) = kernels("AdamW", "bf16-8bit")
    assert {operand.dtype for operand in kernel.operands} == {"bfloat16", "int8", "uint8"}
    assert_spills_nothing(compiled(kernel, "sm_90", widths=(32, 64, source.STRIP, TUNING.patch)))
