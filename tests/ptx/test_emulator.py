"""The emulator itself, on instructions whose results follow from the PTX manual."""

import math

import numpy as np
import pytest

from ptx.translation import Translation

NAN, TINY = 0x7FFFFFFF, 2.0**-140


def bits(*numbers):
    """Floats are packed as fp32, the first one lowest."""
    if isinstance(numbers[0], int):
        return numbers[0]
    return int.from_bytes(np.array(numbers, "<f4").tobytes(), "little")


# An opcode, its sources, and the result.
CASES = [
    ("fma.rn.f32", 1 + 2.0**-12, 1 + 2.0**-12, -1.0, 2.0**-11 + 2.0**-24),
    ("fma.rn.f32x2", bits(2.0, 3.0), bits(5.0, 7.0), bits(1.0, -1.0), bits(11.0, 20.0)),
    ("sub.rn.f32x2", bits(2.0, 3.0), bits(5.0, 1.0), bits(-3.0, 2.0)),
    ("add.rn.f32.f16", 0x3C00, 2.0, 3.0),
    ("fma.rn.f32.bf16", 0x4000, 0x4040, 1.0, 7.0),
    ("mul.rn.f32", TINY, 2.0, 2 * TINY),
    ("mul.rn.ftz.f32", 2.0**-100, -(2.0**-40), -0.0),
    ("sqrt.rn.f32", TINY, 2.0**-70),
    ("sqrt.rn.f32", -1.0, NAN),
    ("sqrt.approx.f32", TINY, bits(2.0**-70) + 1),
    ("sqrt.approx.ftz.f32", TINY, 0.0),
    ("rsqrt.approx.f32", 4.0, bits(0.5) + 1),
    ("rsqrt.approx.ftz.f32", TINY, math.inf),
    ("rcp.rn.f32", 4.0, 0.25),
    ("rcp.approx.ftz.f32", 4.0, bits(0.25) + 1),
    ("div.full.f32", 2.0**126, 2.0**127, bits(0.5) + 1),
    ("div.approx.f32", 2.0**126, 2.0**127, 0.0),
    ("div.approx.ftz.f32", 3.0, 2.0, bits(1.5) + 1),
    ("max.f32", 1.0, math.nan, 1.0),
    ("min.f32", math.nan, 1.0, 1.0),
    ("min.f32", 0.0, -0.0, -0.0),
    ("max.f32", 1.0, 2.0, 3.0, 3.0),
    ("max.NaN.f32", 1.0, math.nan, NAN),
    ("min.NaN.f32", 2.0, 1.0, 1.0),
    ("setp.ne.f32", math.nan, 1.0, 0),
    ("setp.ltu.f32", math.nan, 1.0, 1),
    ("setp.lt.s16", 0x8000, 1, 1),
    ("add.s16", 0xFFFF, 2, 1),
    ("shr.s16", 0x8000, 0x10000, 0xFFFF),
    ("shl.b16", 0x8001, 1, 2),
    ("mul.wide.s16", 0xFFFF, 2, 0xFFFFFFFE),
    ("add.s16x2", 0x0001FFFF, 0x00010001, 0x00020000),
    ("max.s16x2", 0x80000005, 0x00010002, 0x00010005),
    ("max.u16x2", 0x80000005, 0x00010002, 0x80000005),
    ("min.relu.s16x2", 0x80000005, 0x00010002, 0x00000002),
    ("lop3.b32", 0xF0, 0xCC, 0xAA, 0x6A, 0x6A),
    ("prmt.b32", 0x33221180, 0x77665544, 0x7418, 0x774411FF),
    ("bfe.s32", 0xA0, 4, 4, 0xFFFFFFFA),
    ("bfe.u32", 0xFA0, 4, 4, 0xA),
    ("bfi.b32", 0x15, 0xFFF, 4, 4, 0xF5F),
    ("shf.l.wrap.b32", 0x80000000, 1, 33, 3),
    ("mul.hi.u32", 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFE),
    ("mul.hi.s32", 0xFFFFFFFF, 2, 0xFFFFFFFF),
    ("mul.hi.u64", 2**64 - 1, 2**64 - 1, 2**64 - 2),
    ("mad.wide.u32", 2**31, 4, 2**40, 2**40 + 2**33),
    ("div.s64", 2**64 - 7, 2, 2**64 - 3),
    ("rem.s64", 2**64 - 7, 2, 2**64 - 1),
    ("div.u64", 2**64 - 7, 2, 2**63 - 4),
    ("cvt.rzi.s32.f32", 1e20, 2**31 - 1),
    ("cvt.rzi.u16.f32", -3.0, 0),
    ("cvt.rni.s32.f32", 2.5, 2),
    ("cvt.rn.f32.s16", 0xFFFE, -2.0),
    ("cvt.rn.f16x2.f32", 1.0, -2.0, 0x3C00C000),
    ("cvt.rn.bf16.f32", 0x3F818000, 0x3F82),
]


def kernel(*lines):
    return "\n".join([".entry test() {", "ld.param.b64 %out, [test_param_0];", *lines, "}"])


def test_instructions_give_the_manuals_results(emulator):
    lines = [
        f"{opcode} %r, {', '.join(str(bits(each)) for each in sources)}; st.global.b64 [%out + {8 * n}], %r;"
        for n, (opcode, *sources, _) in enumerate(CASES)
    ]
    results = emulator.run_ptx(kernel(*lines), np.zeros(len(CASES), np.uint64)).tolist()
    assert [(case, hex(got)) for case, got in zip(CASES, results, strict=True) if got != bits(case[-1])] == []


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("ld.global.v2.b32 {%a, %b}, [%out + 4];", "misaligned"),
        ("st.shared.b32 [global_smem + 16], 0;", "bad shared"),
        ("setp.eq.b32 %p, %tid.x, 0; @%p ret; bar.sync 0;", "divergent barrier"),
        ("setp.eq.b32 %p, %tid.x, 0; @%p shfl.sync.bfly.b32 %a, 0, 1, 31, -1;", "divergent warp"),
    ],
)
def test_what_a_gpu_forbids_fails(emulator, lines, reason):
    with pytest.raises(RuntimeError, match=reason):
        emulator.run_ptx(kernel(lines), np.zeros(2, np.uint64), shared=16)


@pytest.mark.parametrize(
    "statement", ["add.rz.f32 %a, %b, %c", "add.f64 %a, %b, %c", "ld.local.b32 %a, [%b]"]
)
def test_an_unknown_instruction_is_named(statement):
    with pytest.raises(NotImplementedError, match=statement.split()[0]):
        Translation(kernel(f"{statement};"))
