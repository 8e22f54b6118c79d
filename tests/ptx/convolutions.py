"""Weights that take the transposed and the unrolled paths, for the interpreter and the emulator alike."""

import itertools

import pytest
import torch
from guards import assert_same, guarded, guarded_run
from table import RULES, weights

# Each is large enough for codes. The second 3 x 3 one ends inside a block.
SHAPES = {
    "3x3": [(16, 32, 3, 3), (23, 21, 3, 3)],
    "1x1": [(64, 64, 1, 1)],
    "depthwise": [(512, 1, 3, 3)],
    "7x7": [(32, 3, 7, 7)],
    "conv1d": [(32, 32, 5)],
    "matrix": [(48, 96)],
}
OPTIMIZERS = {
    "adamw8bit": ("AdamW", {"state_format": "8bit"}),
    "adamw4bit": ("AdamW", {"state_format": "4bit"}),
    "adafactor": ("Adafactor", {}),
    "came8bit": ("CAME", {"state_format": "8bit"}),
    "adafactor-flat": ("Adafactor", {"flatten": True}),
    "came8bit-flat": ("CAME", {"state_format": "8bit", "flatten": True}),
}


def each_convolution(*usual):
    """All but the usual cases are exhaustive."""
    cases = [
        *itertools.product(OPTIMIZERS, [*SHAPES][:-1], ["aligned", "channels_last"]),
        *itertools.product(OPTIMIZERS, ["matrix"], ["transposed"]),
    ]
    assert set(usual) <= set(cases)
    marked = [pytest.param(*case, marks=() if case in usual else pytest.mark.exhaustive) for case in cases]
    return pytest.mark.parametrize(("optimizer", "kind", "layout"), marked)


def assert_convolution_equals_eager(optimizer, kind, layout):
    (name, options), shapes, dtype = OPTIMIZERS[optimizer], SHAPES[kind], torch.bfloat16
    rule = RULES[name]
    params = [torch.nn.Parameter(guarded(weight, [], layout)) for weight in weights(shapes, dtype)]
    assert not rule.build(params, backend="triton", **options).unfused_parameters()
    fused, plain = (
        guarded_run(rule, shapes, dtype, (layout, layout), steps=2, backend=backend, **options)
        for backend in ("triton", "eager")
    )
    assert_same(rule, fused, plain, shapes, dtype)
