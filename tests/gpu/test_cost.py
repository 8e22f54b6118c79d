"""Counts of machine instructions, and `ravine explain --gpu`."""

import re
import sys

import pytest
import torch
from typer.testing import CliRunner

from ravine._cli.app import app
from ravine._compiler.kernel import Access, Grid, Instruction, Kernel, Operand
from ravine._config.footprint import on_a_matrix

triton = pytest.importorskip("triton")
from ravine._backends.triton.cost import Pass, _per_element, cost, passes  # noqa: E402
from ravine._backends.triton.source import Tuning, Variant  # noqa: E402

LARGE = Grid(1, 1, 1 << 20)
GPUS = ("sm_80", "sm_90", "sm_100", "sm_120")
# On bf16 weights, as in docs/gpu.md.
COUNTS = {
    "adamw8bit": (49.3, 48.2, 43.2, 49.6),
    "adamw4bit": (60.9, 60.0, 54.9, 61.1),
    "lion8bit": (34.3, 33.9, 31.4, 34.6),
    "lion4bit": (64.7, 64.7, 60.3, 65.2),
    "adamw": (35.1, 34.9, 31.1, 36.4),
}
# The instructions of the usual pass end in a star.
LOOP = """
LDG.E.64 R4, [R2] ;
.loop:
@!P4 LDG.E.128 R8, [R4] ; *
@!P5 BRA `(.shifted) ; *
SEL R8, R8, R9, P1 ;
.shifted:
@!P0 BRA `(.quick) ; *
CALL.REL.NOINC `($slow) ;
BRA `(.rooted) ;
.quick:
FMUL R1, R8, R8 ; *
FFMA R1, R1, R8, R8 ; *
FFMA R1, R1, R8, R8 ; *
.rooted:
BRA.DIV UR4, `(.diverged) ; *
.joined:
@P4 BRA `(.stored) ; *
STG.E.64 [R4], R8 ; *
STG.E.U16 [R6], R1 ; *
.stored:
@P2 EXIT ; *
BRA `(.loop) ; *
.diverged:
WARPSYNC R3 ;
BRA `(.joined) ;
$slow:
RET.REL.NODEC R8 `(ravine_stage) ;
"""


def powers(count):
    """Squares an fp32 array in place, this many times."""
    products = (Instruction("mul", "float", (number, number)) for number in range(count))
    steps = Instruction("load", "float", (), 0), *products, Instruction("store", "float", (count,), 0)
    return Kernel((Operand("float32", Access.EACH),), (), steps)


def test_a_pass_leaves_out_slow_paths_and_optional_work_but_no_store():
    listing = re.sub(r"^(?=.*;)", "    /*0a10*/    ", LOOP, flags=re.MULTILINE)
    assert [(each.instructions, each.vector_bytes) for each in passes(listing)] == [(LOOP.count("*"), 24)]


def test_an_unrolled_loop_counts_the_same():
    loops = (Pass(instructions=40 * times, vector_bytes=64 * times) for times in (1, 4))
    variant = Variant.for_grids(powers(1), [LARGE], Tuning())
    assert [_per_element(variant, loop) for loop in loops] == [5, 5]


@pytest.mark.parametrize("gpu", ["sm_75", "sm_90", "sm_120"])
def test_each_further_product_counts_as_one_instruction(gpu):
    fewer, more = (cost(powers(count), LARGE, gpu) for count in (20, 40))
    assert more.instructions - fewer.instructions == pytest.approx(20, abs=1)
    assert 20 < fewer.instructions < 28


@pytest.mark.skipif(not triton.__version__.startswith("3.9."), reason="the counts are those of Triton 3.9")
@pytest.mark.parametrize(
    "gpu", [g if g == "sm_90" else pytest.param(g, marks=pytest.mark.exhaustive) for g in GPUS]
)
@pytest.mark.parametrize("name", COUNTS)
def test_the_documented_counts_hold(name, gpu):
    _, layout = on_a_matrix(name, torch.bfloat16, dialect=None)
    (stage,) = layout.program.stages
    found = cost(stage.kernel, layout.grid(stage.space), gpu)
    assert found.instructions == pytest.approx(COUNTS[name][GPUS.index(gpu)], abs=0.25)
    assert found.spilled == 0


def explained(*words):
    return CliRunner().invoke(app, ["explain", "adamw8bit", "--dtype", "bf16", *words])


def test_explain_shows_instructions_registers_and_spills():
    shown = explained("--gpu", "sm_90").output.partition("Instructions per parameter on sm_90")[2]
    instructions, registers, spilled = map(float, re.search(r"1 +([\d.]+) +(\d+) +(\d+)", shown).groups())
    assert 20 < instructions < 100
    assert 16 < registers <= Tuning().registers
    assert spilled == 0


def test_spills_are_seen():
    operands = (Operand("float32", Access.EACH),) * 12
    loads = [Instruction("load", "float", (), index) for index in range(12)]
    stores = [Instruction("store", "float", (index - 1 if index else 11,), index) for index in range(12)]
    found = cost(Kernel(operands, (), (*loads, *stores)), LARGE, "sm_90", Tuning(registers=32))
    assert found.registers <= 32
    assert found.spilled > 0


@pytest.mark.parametrize("gpu", ["h100", "sm_99", "sm_70", "sm_090", "gfx942", ""])
def test_explain_refuses_other_gpus(gpu):
    result = explained("--gpu", gpu)
    assert result.exit_code == 2
    assert f"has no tools for {gpu!r}" in result.output


def test_explain_needs_triton_only_for_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "ravine._backends.triton.cost")
    assert explained().exit_code == 0
    result = explained("--gpu", "sm_90")
    assert result.exit_code == 2
    assert "--gpu needs Triton" in result.output
