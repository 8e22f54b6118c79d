"""The fused kernels against the eager back end. They write through raw pointers, so guards surround all."""

import math
import platform

import pytest
import torch
from guards import assert_same, guarded_run
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import each_backend, each_rule, each_storage
from table import RULES, STORAGES, assert_equal, params_of, train, weights

import ravine
from ravine._backends import select
from ravine._backends.eager import backend as eager
from ravine._backends.eager.chunks import Limits
from ravine._backends.llvm import threads as thread_runner
from ravine._backends.llvm.backend import LlvmBackend
from ravine._backends.tiles import Tile, cut
from ravine._compiler.kernel import Access, Grid


@pytest.mark.sampled
@each_rule
@each_storage
def test_kernels_equal_eager(rule, dtype, storage):
    shapes = [(64, 96), (96, 48), (37,), (2, 17, 19), (0, 5), ()]
    fused, plain = (guarded_run(rule, shapes, dtype, backend=b, **storage) for b in ("llvm", "eager"))
    assert_same(rule, fused, plain, shapes, dtype)


SIZES = st.sampled_from([0, 1, 2, 3, 15, 16, 17, 31, 33, 48, 64, 130])
LAYOUTS = st.sampled_from(["contiguous", "contiguous", "transposed", "spaced"])


@pytest.mark.sampled
@each_rule
@settings(max_examples=12)
@given(
    shapes=st.lists(
        st.lists(SIZES, max_size=3).map(tuple).filter(lambda s: math.prod(s) < 1e5), min_size=1, max_size=3
    ),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    storage=st.sampled_from(["fp32", "bf16-8bit"]),
)
def test_any_shapes_and_strides(rule, shapes, layouts, storage):
    dtype, options = STORAGES[storage]
    fused = guarded_run(rule, shapes, dtype, layouts, backend="llvm", **options)
    # Rounding noise follows the weight's order in memory; without noise, any layout gives the same.
    twin_layouts = ("contiguous" if storage == "fp32" else layouts[0], "contiguous")
    plain = guarded_run(rule, shapes, dtype, twin_layouts, backend="eager", **options)
    assert_same(rule, fused, plain, shapes, dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "Prodigy"])
@pytest.mark.parametrize("layout", ["contiguous", "spaced"])
def test_tensors_of_many_tiles_and_chunks(name, layout, monkeypatch):
    monkeypatch.setattr(eager, "_CPU_LIMITS", Limits(chunk=4096, packed=1024))
    shapes, rule = [(300, 480), (2, 70016), (3, 130, 32), (70001,)], RULES[name]
    fused = guarded_run(rule, shapes, torch.float32, state_format="8bit", backend="llvm")
    plain = guarded_run(rule, shapes, torch.float32, (layout, layout), state_format="8bit", backend="eager")
    assert_same(rule, fused, plain, shapes, torch.float32)


def test_channels_last_weights_stay_fused():
    (param,) = weights([(8, 4, 3, 3)])
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    param.grad = torch.ones_like(param)
    optimizer = ravine.AdamW([param])
    optimizer.step()
    assert optimizer.active_backends() == ("llvm",)
    assert optimizer.state[param]["exp_avg"].stride() == param.stride()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx2,+f16c"), ("x86-64", "")])
@pytest.mark.parametrize(
    ("name", "storage"),
    [("AdamW", "bf16-4bit"), ("Lion", "bf16-8bit"), ("Adafactor", "fp32"), ("Lamb", "fp32")],
)
def test_kernels_for_plainer_processors(cpu, features, name, storage, monkeypatch):
    if features and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("needs AVX2")
    (dtype, options), shapes = STORAGES[storage], [(64, 96), (96, 48), (37,)]
    plain = guarded_run(RULES[name], shapes, dtype, backend="eager", **options)
    backend = LlvmBackend(cpu, features)
    monkeypatch.setattr(select, "_load", lambda _: backend)
    assert_same(
        RULES[name], guarded_run(RULES[name], shapes, dtype, backend="llvm", **options), plain, shapes, dtype
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_kernels_for_avx512_use_whole_registers():
    optimizer = ravine.AdamW(weights([(64, 96)], torch.bfloat16), state_format="8bit")
    (stage,) = optimizer._layout(params_of(optimizer)[0]).program.stages
    assembly = LlvmBackend("skylake-avx512", "+avx512f,+avx512bw").assembly(stage.kernel)
    assert any("vsqrtps" in line and "zmm" in line for line in assembly.splitlines())


@pytest.mark.sampled
@each_rule
@each_backend
def test_results_do_not_depend_on_threads(rule, backend, threads, monkeypatch):
    if rule is RULES["GaLore"]:
        pytest.skip("LAPACK's SVD depends on the number of threads")
    shapes, results = [(1100, 192), (200_001,)], []
    dtype = torch.bfloat16 if backend == "llvm" else torch.float32
    for count in (1, 2, 5):
        threads(count)
        if count == 5:
            monkeypatch.setattr(thread_runner, "_openmp", lambda: None)  # as on macOS and Windows
        results.append(train(rule.build(weights(shapes, dtype), state_format="8bit", backend=backend), 2))
        assert torch.get_num_threads() == count
    assert_equal(results[0], results[1])
    assert_equal(results[0], results[2])


@pytest.mark.parametrize("size", [2**31 + 300, 2**32 + 1])
def test_tiles_cover_huge_tensors_once(size):
    tiles = cut([Grid(1, 1, size)], LlvmBackend.tile_size, LlvmBackend.tile_size, {Access.TENSOR}).tiles
    ends = tiles[:, Tile.FIRST_COLUMN] + tiles[:, Tile.COLUMNS]
    assert (tiles[0, Tile.FIRST_COLUMN], ends[-1]) == (0, size)
    assert (ends[:-1] == tiles[1:, Tile.FIRST_COLUMN]).all()


@pytest.mark.exhaustive
def test_a_tensor_past_two_to_the_31():
    """Needs 11 GB."""
    param = torch.nn.Parameter(torch.zeros(2**21 + 1, 1024, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    ravine.Lion([param], lr=0.5, state_format="8bit").step()
    assert param.detach().view(-1)[[0, 2**31 - 1, 2**31, -1]].tolist() == [-0.5] * 4


@each_backend
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "Prodigy"])
def test_a_step_makes_no_temporary_of_the_weights_size(name, backend):
    (param,) = weights([(2048, 2048)])
    optimizer = RULES[name].build([param], state_format="8bit", max_grad_norm=1.0, backend=backend)
    optimizer.init_state()
    param.grad = torch.ones_like(param)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        optimizer.step()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= param.nbytes / 8
