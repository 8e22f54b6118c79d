"""Kernels compiled for GPUs that need not be present."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from marks import each_pairing
from table import RULES, STORAGES, params_of, weights

from ravine._compiler.expr import BITS
from ravine._compiler.kernel import Grid

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from ravine._backends.triton import build, cost, source  # noqa: E402
from ravine._backends.triton.source import Variant  # noqa: E402

TUNING = source.Tuning()
EXHAUSTIVE = pytest.mark.exhaustive
LARGE = Grid(1, 1, 1 << 20)
TARGETS = {
    **{f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 90, 100, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def kernels(name, storage):
    dtype, formats = STORAGES[storage]
    optimizer = RULES[name].build(weights([(64, 64)], dtype), **formats)
    program = optimizer._layout(params_of(optimizer)[0]).program
    return list(dict.fromkeys(stage.kernel for stage in program.stages))


def compiled(kernel, target, **fields):
    variant = Variant.for_grids(kernel, [LARGE], TUNING)._replace(**fields)
    if target == "gfx942":
        return variant, build.binary(variant.source(), TARGETS[target], TUNING)
    return cost.compiled(variant, TARGETS[target], TUNING)


def assert_spills_nothing(binary):
    assert cost.resources(binary)[1] == 0


def assert_wide_accesses(variant, ptx):
    """A thread moves its run of each array 128 bits at a time, if it has as many."""
    kernel = variant.kernel
    for op, instruction in (("load", "ld"), ("store", "st")):
        operands = [kernel.operands[index] for index in kernel.targets(op)]
        expected = sum(variant.run * BITS[each.dtype] // 128 for each in operands if each.is_full_size)
        expected += op == "load" and kernel.gradient is not None  # the next vector, in case it is unaligned
        assert len(re.findall(rf"{instruction}\.global\.(?:v4\.[bf]32|v2\.b64)", ptx)) >= expected


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
@each_pairing(1)
def test_kernels_compile(name, storage, target):
    for kernel in kernels(name, storage):
        variant, binary = compiled(kernel, target)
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
            assert_wide_accesses(variant, ptx)
        assert_spills_nothing(binary)


@pytest.mark.exhaustive
def test_a_kernel_with_a_path_for_every_width_spills_nothing():
    (kernel,) = kernels("AdamW", "bf16-8bit")
    assert {operand.dtype for operand in kernel.operands} == {"bfloat16", "int8", "uint8"}
    assert_spills_nothing(compiled(kernel, "sm_90", widths=(32, 64, source.STRIP, TUNING.patch))[1])


@pytest.mark.parametrize(
    "target", [t if t == "gfx942" else pytest.param(t, marks=EXHAUSTIVE) for t in TARGETS]
)
@pytest.mark.parametrize("name", ["AdamW", pytest.param("CAME", marks=EXHAUSTIVE)])
def test_kernels_for_channels_last_filters_compile(name, target):
    weight = torch.empty(16, 32, 3, 3, dtype=torch.bfloat16, memory_format=torch.channels_last)
    optimizer = RULES[name].build([weight.requires_grad_()], state_format="8bit")
    layout = optimizer._layout(weight)
    for stage in layout.program.stages:
        _, binary = compiled(stage.kernel, target, has_transposed=layout.grid(stage.space).taps > 1)
        if target == "gfx942":
            assert binary.asm["hsaco"].startswith(b"\x7fELF")
        else:
            assert_spills_nothing(binary)


@pytest.mark.parametrize(("spills", "chosen"), [((0, 0, 0), 32), ((4, 0, 0), 16), ((8, 4, 2), 8)])
def test_a_gpu_gets_the_longest_run_that_spills_nothing(spills, chosen, monkeypatch):
    binaries = {run: mock.MagicMock(n_spills=count) for run, count in zip((32, 16, 8), spills, strict=True)}
    monkeypatch.setattr(build, "binary", lambda run, *_: binaries[run])
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    variants = Variant.for_grids(*kernels("AdamW", "bf16-8bit"), [LARGE], TUNING).with_shorter_runs()
    build.for_gpu([each.run for each in variants], torch.device("cpu"), TUNING)(1)
    assert [run for run, binary in binaries.items() if binary[1, 1, 1].called] == [chosen]
