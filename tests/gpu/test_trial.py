"""The first-use check: what it lets pass, what it rejects, and which kernels it tries."""

import contextlib
import itertools
import math

import pytest
import torch
from table import RULES, STORAGES, params_of, train, weights

from ravine._backends.eager.backend import EagerBackend
from ravine._backends.interface import BackendUnavailableError
from ravine._backends.tiles import Tile, cut
from ravine._compiler.kernel import Access, Grid, Instruction, Kernel, Operand

pytest.importorskip("triton")
from ravine._backends.triton import build, trial
from ravine._backends.triton.source import STRIP, Tuning, Variant
from ravine._backends.triton.trial import suspects


def variant_of(storage):
    dtype, formats = STORAGES[storage]
    optimizer = RULES["AdamW"].build(weights([(64, 64)], dtype), **formats)
    (stage,) = optimizer._layout(params_of(optimizer)[0]).program.stages
    return Variant.for_grids(stage.kernel, [Grid(1, 1, 4096)], Tuning())


class Altered(EagerBackend):
    """Scales the numbers that a kernel is given, and then changes the first tensor that `picks` accepts."""

    def __init__(self, factor=1.0, picks=None, change=None):
        super().__init__(is_exact=True)
        self._factor, self._picks, self._change = factor, picks, change

    def bind(self, kernel, grids, device):
        exact = super().bind(kernel, grids, device)

        def launch(arrays, scalars, active):
            pairs = zip(scalars, kernel.scalars, strict=True)
            exact(arrays, [each * self._factor if kind == "float" else each for each, kind in pairs], active)
            if self._change:
                index = next(i for i in range(len(arrays)) if self._picks(kernel, i))
                self._change(arrays[index].select([0])[0])

        return launch


def stored(dtype, is_scale=False):
    return lambda kernel, index: (
        index in kernel.targets("store")
        and dtype in kernel.operands[index].dtype
        and (kernel.operands[index].span > 1) is is_scale
    )


def check(storage, backend):
    trial.check(variant_of(storage), backend, torch.device("cpu"))


@pytest.mark.parametrize("storage", STORAGES)
def test_errors_in_the_last_bits_pass(storage):
    check(storage, Altered(1 + 2.0**-22))


def test_a_block_that_now_and_then_takes_another_scale_passes():
    blocks = itertools.count()
    check("bf16-8bit", Altered(1.0, stored("float", True), lambda scales: scales[next(blocks)].mul_(2)))


@pytest.mark.parametrize(
    ("root", "outcome"),
    [(0.0, contextlib.nullcontext()), (math.nan, pytest.raises(BackendUnavailableError))],
    ids=["zero passes", "NaN is rejected"],
)
def test_dividing_by_the_root_of_a_denormal(root, outcome):
    steps = [("load", (), 0), ("sqrt", (0,)), ("const", (), 1.0), ("div", (2, 1)), ("store", (3,), 0)]
    code = tuple(Instruction(op, "float", *rest) for op, *rest in steps)
    variant = Variant.for_grids(
        Kernel((Operand("float32", Access.EACH),), (), code), [Grid(1, 1, 8)], Tuning()
    )
    device = Altered(1.0, stored("float"), lambda x: x.copy_(x.where(x < 2.0**63, 1 / torch.tensor(root))))
    with outcome:
        trial.check(variant, device, torch.device("cpu"))


def past_the_end(tensor):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + len(tensor))


FAULTS = {
    "a thousandth": ("fp32", None, None, 1.001),
    "a hundredth in 16 bits": ("bf16-8bit", None, None, 1.01),
    "a last weight": ("fp32", stored("float"), lambda x: x[-1].add_(1e-3), 1.0),
    "a NaN": ("fp16", stored("float"), lambda x: x[5].fill_(math.nan), 1.0),
    "one code": ("bf16-8bit", stored("int8"), lambda x: x[5].bitwise_xor_(4), 1.0),
    "one high nibble": ("bf16-4bit", stored("int4"), lambda x: x[5].bitwise_xor_(64), 1.0),
    "codes all off by one": ("bf16-8bit", stored("int8"), lambda x: x.bitwise_xor_(1), 1.0),
    "last places all off": ("fp16", stored("float16"), lambda x: x.view(torch.int16).add_(1), 1.0),
    "always one scale": ("bf16-8bit", stored("float", True), lambda x: x[-1].mul_(2), 1.0),
    "a bit outside": ("bf16-8bit", stored("int8"), lambda x: past_the_end(x).bitwise_xor_(1), 1.0),
    "a bit of a gradient": ("fp32", lambda k, i: i == k.gradient, lambda x: x[0].mul_(1 + 2.0**-22), 1.0),
}


@pytest.mark.parametrize(("storage", "picks", "change", "factor"), FAULTS.values(), ids=FAULTS)
def test_faults_are_rejected(storage, picks, change, factor):
    with pytest.raises(BackendUnavailableError, match="differs from the eager"):
        check(storage, Altered(factor, picks, change))


@pytest.mark.parametrize(("byte", "is_suspect"), [(-1, False), (0x1F, False), (0x02, True), (-128, True)])
def test_signed_nibbles_are_compared_one_by_one(byte, is_suspect):
    expected = torch.zeros(100, dtype=torch.int8)
    actual = expected.index_fill(0, torch.tensor(7), byte)
    found = suspects(actual, expected, expected == 0, Operand("int4", Access.EACH), False)
    assert found.nonzero().flatten().tolist() == [7] * is_suspect


def test_scratch_tensors_take_every_path():
    widths = (32, 64, STRIP, Tuning().patch)
    grids = trial._grids(variant_of("bf16-8bit")._replace(widths=widths))
    tiles = cut(grids, 8 * widths[-1], 8 * widths[-1], set()).tiles
    paths = [sum(columns > width for width in widths[:-1]) for columns in tiles[:, Tile.COLUMNS]]
    assert paths == sorted([*range(len(widths))] * 3)


@pytest.mark.parametrize("storage", ["bf16-8bit", "fp16"])
def test_transposed_scratch_tensors_take_the_same_paths_in_whole_slabs(storage):
    variant = variant_of(storage)._replace(widths=(32, 64, STRIP, Tuning().patch))
    plain, both = trial._grids(variant), trial._grids(variant._replace(has_transposed=True))
    unit = max(variant.kernel.block, 8)
    for grid, twin in zip(plain, both[len(plain) :], strict=True):
        assert min(twin.channels, twin.taps) > 1
        assert twin.size % (twin.channels * twin.taps) == 0
        assert (twin.columns % unit == 0) == (grid.columns % unit == 0)
        assert twin.columns == grid.columns or twin.rows == 1 < STRIP < twin.columns


@pytest.mark.usefixtures("interpreter")
def test_every_launcher_that_meets_real_tensors_was_tried_itself(monkeypatch):
    """CAME at LoRA's rank 64 has narrow variants, of its stages and of the kernels that add their sums."""
    tried, used, launched = set(), set(), []

    def launcher(_):
        own = object()
        return lambda *_: launched.append(own)

    def first_launch(variant, backend, device):
        used.update(launched)
        launched.clear()
        trial.Trial(variant, 0).results(backend, device)
        tried.add(launched[0])  # The rest add its partial sums.
        launched.clear()

    monkeypatch.setattr(build, "for_interpreter", launcher)
    monkeypatch.setattr(trial, "check", first_launch)
    params = weights([(320, 64)], torch.bfloat16)
    train(RULES["CAME"].build(params, state_format="8bit", backend="triton"), 1)
    assert len(tried) > 5
    assert used | set(launched) == tried
