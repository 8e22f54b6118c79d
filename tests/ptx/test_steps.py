"""Steps by compiled PTX, each kernel after its first-use check, against the eager back end."""

import itertools
from unittest import mock

import pytest
from guards import assert_same, guarded_run
from table import RULES, STORAGES, assert_follows, weights

# Several tiles, a tail, an empty tensor and a scalar.
SHAPES = [(130, 288), (37,), (0, 5), ()]
# Of weights and state, and of gradients: vector loads, shifted ones, and the scalar path.
LAYOUTS = [("aligned", "aligned"), ("aligned", "contiguous"), ("contiguous", "contiguous")]
USUAL = [
    ("sm_90", "AdamW", "bf16-8bit"),
    ("sm_90", "AdamW", "bf16-4bit"),
    ("sm_90", "Lion", "fp16"),
    ("sm_90", "Adafactor", "fp32"),
    ("sm_100", "AdamW", "bf16-8bit"),
]
OTHERS = [
    *itertools.product(["sm_90"], RULES, STORAGES),
    *itertools.product(["sm_75", "sm_100", "sm_120"], ["AdamW", "CAME"], STORAGES),
]


def assert_equals_eager(name, storage, shapes=SHAPES):
    rule, (dtype, formats) = RULES[name], STORAGES[storage]
    expected = guarded_run(rule, shapes, dtype, backend="eager", **formats)
    for layouts in LAYOUTS:
        actual = guarded_run(rule, shapes, dtype, layouts, backend="triton", **formats)
        if rule.uses_torch_code:
            assert_follows(actual, expected, weights(shapes, dtype), 0.2)
        else:
            assert_same(rule, actual, expected, shapes, dtype)


@pytest.mark.parametrize(
    ("gpu", "name", "storage"),
    [*USUAL, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in OTHERS if case not in USUAL)],
)
def test_kernels_equal_eager(emulator, gpu, name, storage):
    emulator.call(gpu, assert_equals_eager, name, storage)


@pytest.mark.exhaustive
def test_narrow_matrices_such_as_loras(emulator):
    emulator.call("sm_90", assert_equals_eager, "CAME", "bf16-8bit", [(320, 64)])


def assert_follows_eager_with_fused_products(name, storage):
    import triton

    compiled, listings = triton.compile, []

    def fusing(source, target, options):
        binary = compiled(source, target=target, options=options | {"enable_fp_fusion": True})
        listings.append(binary.asm["ptx"])
        return binary

    rule, (dtype, formats) = RULES[name], STORAGES[storage]
    with mock.patch.object(triton, "compile", fusing):
        runs = [guarded_run(rule, SHAPES, dtype, backend=b, **formats) for b in ("triton", "eager")]
    assert "fma.rn" in "".join(listings)
    assert_follows(*runs, weights(SHAPES, dtype), 1e-3, flips=0.02)


@pytest.mark.parametrize(
    "storage", [s if s == "fp32" else pytest.param(s, marks=pytest.mark.exhaustive) for s in STORAGES]
)
def test_the_first_use_check_passes_where_the_compiler_fuses_unasked(emulator, storage):
    """Triton 3.6 does so on sm_100 and sm_120."""
    emulator.call("sm_120", assert_follows_eager_with_fused_products, "AdamW", storage)
