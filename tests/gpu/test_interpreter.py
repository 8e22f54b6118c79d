"""The Triton back end on CPU tensors, under Triton's interpreter."""

import warnings
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from graphs import Graph
from guards import Result, assert_same, guarded_run
from marks import each_pairing
from ptx.convolutions import assert_convolution_equals_eager, each_convolution
from replays import assert_replays_equal_steps
from table import RULES, STORAGES, assert_equal, gradient, params_of, train, weights

import ravine
from ravine._backends import select

pytest.importorskip("triton")
from ravine._backends import devices
from ravine._backends.triton import backend, build, intrinsics, operations, path

pytestmark = pytest.mark.usefixtures("interpreter")


@pytest.fixture
def untried(monkeypatch):
    """The trial takes longer than these comparisons, which do its job."""
    monkeypatch.setattr(backend.TritonBackend, "_fault", lambda *_: None)


def assert_equals_eager(name, storage, shapes, layout, **options):
    rule, (dtype, formats) = RULES[name], STORAGES[storage]
    fused, plain = (
        guarded_run(rule, shapes, dtype, (layout, layout), steps=2, backend=b, **formats, **options)
        for b in ("triton", "eager")
    )
    assert_same(rule, fused, plain, shapes, dtype)


@pytest.mark.sampled
@pytest.mark.usefixtures("untried")
@each_pairing(2)
def test_kernels_equal_eager(name, storage):
    assert_equals_eager(name, storage, [(64, 64), (37,), (2, 17, 19), (0, 5), ()], "aligned")


@pytest.mark.sampled
@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize(
    ("name", "storage"),
    [("AdamW", "bf16-4bit"), ("Lamb", "fp16"), ("Adafactor", "bf16-8bit"), ("Lion", "fp32")],
)
def test_unaligned_views_and_blocks_of_sixteen(name, storage):
    assert_equals_eager(name, storage, [(86, 48), (3, 301)], "contiguous")


@pytest.mark.usefixtures("untried")
@each_convolution(
    ("adamw4bit", "3x3", "channels_last"),
    ("adamw8bit", "matrix", "transposed"),
    ("came8bit-flat", "conv1d", "channels_last"),
)
def test_convolutions_equal_eager(optimizer, kind, layout):
    assert_convolution_equals_eager(optimizer, kind, layout)


def channels_last_filters():
    (weight,) = weights([(16, 32, 3, 3)], torch.bfloat16)
    return [torch.nn.Parameter(weight.detach().to(memory_format=torch.channels_last))]


def test_channels_last_weights_beside_aligned_codes_equal_eager():
    fused, plain = (
        Result(train(RULES["AdamW"].build(channels_last_filters(), state_format="8bit", backend=b), 2))
        for b in ("triton", "eager")
    )
    assert_same(RULES["AdamW"], fused, plain, [(16, 32, 3, 3)], torch.bfloat16)


@pytest.mark.parametrize("name", ["AdamW", pytest.param("Adafactor", marks=pytest.mark.exhaustive)])
def test_the_trial_rejects_a_kernel_that_does_not_transpose(name, monkeypatch):
    monkeypatch.setitem(intrinsics.PORTABLE, "displacement", lambda index, *_: index * 0)
    with pytest.raises(ValueError, match="differs from the eager"):
        train(RULES[name].build(channels_last_filters(), state_format="8bit", backend="triton"), 1)


@pytest.mark.exhaustive
def test_the_trial_rejects_a_kernel_that_misplaces_a_plane(monkeypatch):
    store = path.Path._store
    monkeypatch.setattr(path.Path, "_store", lambda *given: store(*given[:3], min(given[3], 7)))
    with pytest.raises(ValueError, match="differs from the eager"):
        train(ravine.Adafactor(weights([(16, 32, 3, 3)]), backend="triton"), 1)


@pytest.mark.sampled
@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize(
    ("name", "storage", "offsets"),
    [("AdamW", "fp32", 4), ("Lion", "bf16-8bit", 8), ("Adafactor", "fp16", 2), ("Lamb", "fp32", 2)],
)
def test_gradients_that_are_views_at_any_offset(name, storage, offsets):
    dtype, formats = STORAGES[storage]

    def trained(offset):
        optimizer = RULES[name].build(weights([(66, 64), (8,)], dtype), backend="triton", **formats)
        for param in params_of(optimizer):
            buffer = torch.full((param.numel() + 16,), torch.nan, dtype=dtype)
            param.grad = buffer[offset:][: param.numel()].view_as(param).copy_(gradient(param.shape, 0))
        optimizer.step()
        return params_of(optimizer)

    aligned = trained(0)
    for offset in range(1, offsets):
        assert_equal(trained(offset), aligned)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize("name", ["Lamb", "Adafactor"])
def test_tensors_of_several_tiles_with_clipping_and_caution(name):
    assert_equals_eager(name, "fp32", [(130, 264)], "aligned", max_grad_norm=0.5, caution=True)


@pytest.mark.parametrize(
    ("name", "storage"), [("AdamW", "bf16-8bit"), ("Adafactor", "fp32"), ("AdaLRLion", "fp16")]
)
def test_sound_kernels_pass_their_trial_and_leave_the_generator_alone(name, storage):
    dtype, formats = STORAGES[storage]
    optimizer = RULES[name].build(weights([(64, 64)], dtype), backend="triton", **formats)
    before = torch.get_rng_state()
    train(optimizer, 1)
    assert optimizer.active_backends() == ("triton",)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("product", "reason"),
    [("{0} * {1} * 1.001", "differs from the eager"), ("tl.nothing({0}, {1})", "fails to build")],
)
def test_a_bad_kernel_never_touches_the_weights(product, reason, monkeypatch):
    monkeypatch.setitem(operations._OPERATIONS, "mul", product)
    named = ravine.AdamW(weights([(37,)]), backend="triton")
    with pytest.raises(ValueError, match=reason):
        train(named, 1)
    assert_equal(params_of(named), weights([(37,)]))

    monkeypatch.setitem(select._AUTOMATIC, "cpu", "triton")
    monkeypatch.setattr(select, "_warned", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [train(ravine.AdamW(weights([(37,)]), backend=b), 2) for b in ("auto", "auto", "eager")]
    assert [reason in str(each.message) for each in caught if "ravine" in str(each.message)] == [True]
    assert_equal(results[0], results[2])


def test_a_root_that_fails_on_denormals_is_found_and_the_scaled_one_avoids_it(monkeypatch):
    def as_on_rocm(self, x):
        return self.unary_op(x, lambda a: np.where((a > 0) & (a < 2.0**-126), np.float32("nan"), np.sqrt(a)))

    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_precise_sqrt", as_on_rocm)
    with pytest.raises(ValueError, match="differs from the eager"):
        train(ravine.AdamW(weights([(37,)]), backend="triton"), 1)
    monkeypatch.setitem(intrinsics.PORTABLE, "root", intrinsics.BY_TARGET["hip"]["root"])
    select._load.cache_clear()
    assert_equal(*(train(ravine.AdamW(weights([(37,)]), backend=b), 1) for b in ("triton", "eager")))


@pytest.mark.sampled
@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize(("name", "storage"), [("AdamW", "bf16-8bit"), ("Prodigy", "fp32")])
def test_captured_launches_replay_with_new_counts_lr_and_noise(name, storage, monkeypatch):
    graph, interpreted = Graph(torch.device("cpu")), build.for_interpreter

    def recorded(source):
        launch = interpreted(source)
        return lambda *args: (
            graph.calls.append(partial(launch, *args)) if graph.is_capturing else launch(*args)
        )

    def capture(function):
        with graph.capture():
            function()
        return graph.replay

    monkeypatch.setattr(build, "for_interpreter", recorded)
    assert_replays_equal_steps("cpu", name, storage, capture, steps=4, backend="triton")


class OnDevice(torch.Tensor):
    is_cpu = False  # so the host does not read it
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.usefixtures("untried")
def test_an_lr_on_the_device_does_not_outlast_its_step():
    def trained(backend):
        optimizer = ravine.Lion(weights([(37,)]), backend=backend)
        for step, lr in enumerate([0.001, 0.001, torch.tensor(0.5).as_subclass(OnDevice), 0.001]):
            optimizer.param_groups[0]["lr"] = lr
            train(optimizer, [step])
        return params_of(optimizer)

    assert_equal(trained("triton"), trained("eager"))


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        train(ravine.Lion(weights(), backend="triton"), 1)


@pytest.fixture
def counted(untried, monkeypatch):
    """Counts launches in place of running them, and uploads by the table's dtype."""
    counts, upload = Counter(), devices.upload
    monkeypatch.setattr(build, "for_interpreter", lambda _: lambda *_: counts.update(["launch"]))
    monkeypatch.setattr(
        devices, "upload", lambda table, to: counts.update([table.dtype]) or upload(table, to)
    )
    return counts


@pytest.mark.parametrize(
    ("name", "options", "launches"),
    [
        ("AdamW", {}, 1),
        ("Lion", {"max_grad_norm": 1.0}, 3),
        ("Lamb", {}, 3),
        ("Prodigy", {}, 3),
        ("Adafactor", {}, 13),
    ],
)
@pytest.mark.parametrize("tensors", [10, 1000])
def test_launches_do_not_grow_with_the_tensors_and_tables_are_reused(
    name, options, launches, tensors, counted
):
    params = weights([(4 + index % 7, 8) for index in range(tensors)])
    optimizer = RULES[name].build(
        [{"params": params[::2]}, {"params": params[1::2], "lr": 0.5}], backend="triton", **options
    )
    train(optimizer, 1)
    counted.clear()
    optimizer.step()
    assert (counted["launch"], counted[torch.int64]) == (launches, 0)
    params[3].grad = params[3].grad.clone()
    optimizer.step()
    assert counted[torch.int64] > 0
