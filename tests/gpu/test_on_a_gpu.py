"""Skipped without a GPU. `make gpu-check` runs these."""

import warnings

import pytest
import torch
from guards import assert_same, guarded_run
from table import (
    RULES,
    SHAPES,
    STORAGES,
    assert_equal,
    assert_follows,
    each_pairing,
    params_of,
    through_a_file,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error:ravine's triton back end")


def on(device, shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(weight.detach().to(device)) for weight in weights(shapes, dtype)]


@each_pairing(2)
def test_kernels_equal_the_cpu(name, storage, gpu):
    rule, (dtype, formats), shapes = RULES[name], STORAGES[storage], [(300, 480), (37,), (0, 5), ()]
    for layout in ("aligned", "contiguous"):
        fused = guarded_run(rule, shapes, dtype, (layout, layout), device=gpu, backend="triton", **formats)
        plain = guarded_run(rule, shapes, dtype, backend="eager", **formats)
        if name == "Muon":  # A GPU multiplies its matrices in bf16.
            assert_follows(fused, plain, weights(shapes, dtype), 0.2)
        else:
            assert_same(rule, fused, plain, shapes, dtype)


@pytest.mark.parametrize(("name", "waits"), [("AdamW", 0), ("Lamb", 0), ("Adafactor", 0), ("Prodigy", 1)])
def test_the_host_waits_only_for_d(name, waits, gpu):
    optimizer = RULES[name].build(on(gpu), max_grad_norm=1.0)
    for param in train(optimizer, 2):
        param.grad = param.grad.clone()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(each.message) for each in caught) == waits
    assert "triton" in optimizer.active_backends()


def test_a_resumed_run_on_another_stream_has_the_same_bits(gpu):
    first, second, twin = (
        RULES["Lamb"].build(on(gpu, [(1100, 192), (200_001,)], torch.bfloat16), state_format="8bit")
        for _ in range(3)
    )
    for source, target in zip(train(first, 3), params_of(second), strict=True):
        target.data.copy_(source)
    second.load_state_dict(through_a_file(first.state_dict()))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(second, range(3, 6))
    torch.cuda.synchronize()
    assert_equal(params_of(second), train(twin, 6))


def test_parameters_on_several_devices_share_one_norm_and_one_d(gpu):
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    spread = [torch.nn.Parameter(w.detach().to(devices[i % len(devices)])) for i, w in enumerate(weights())]
    optimizer, twin = (RULES["Prodigy"].build(params, max_grad_norm=0.5) for params in (spread, weights()))
    assert_follows(train(optimizer, 5), train(twin, 5), weights(), 1e-4)
    assert optimizer.active_backends() == ("llvm", "triton")


def test_capture_is_refused_before_anything_moves(gpu):
    optimizer = RULES["AdamW"].build(on(gpu))
    params = train(optimizer, 1)
    before = [param.detach().clone() for param in params]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device=gpu)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            optimizer.step()
    assert_equal(params, before)
