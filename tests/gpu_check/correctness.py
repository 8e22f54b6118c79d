"""The device's results against the eager back end's on the CPU."""

import contextlib
import warnings

import torch
from guards import assert_same, guarded_run
from replays import assert_replays_equal_steps
from table import (
    RULES,
    STORAGES,
    assert_equal,
    assert_follows,
    on,
    params_of,
    through_a_file,
    train,
    weights,
)

from gpu_check.jobs import Job


def kernels_equal_the_cpu(device, name, storage):
    rule, (dtype, formats), shapes = RULES[name], STORAGES[storage], [(300, 480), (37,), (0, 5), ()]
    expected = guarded_run(rule, shapes, dtype, backend="eager", **formats)
    for layouts in (("aligned", "aligned"), ("aligned", "contiguous"), ("contiguous", "contiguous")):
        actual = guarded_run(rule, shapes, dtype, layouts, device=device, **formats)
        if RULES[name].uses_torch_code:  # A GPU multiplies its matrices in bf16.
            assert_follows(actual, expected, weights(shapes, dtype), 0.2)
        else:
            assert_same(rule, actual, expected, shapes, dtype)


@contextlib.contextmanager
def _waits(device):
    """Gives a list that gets a warning for each time that the host waits for the device."""
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.filterwarnings("always", "called a synchronizing")
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        yield caught
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def the_host_does_not_wait(device, name):
    optimizer = RULES[name].build(on(device), max_grad_norm=1.0)
    for param in train(optimizer, 2):
        param.grad = param.grad.clone()
    with _waits(device) as waits:
        optimizer.step()
    assert not waits, f"it waits at {waits[0].filename}:{waits[0].lineno}"


def a_cuda_graph_replays_the_step(device, name, storage):
    def capture(function):
        if device.type != "cuda":
            return function
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function()
        return graph.replay

    assert_replays_equal_steps(device, name, storage, capture)


def a_resumed_run_on_another_stream_has_the_same_bits(device):
    first, second, unbroken = (
        RULES["Lamb"].build(on(device, [(1100, 192), (200_001,)], torch.bfloat16), state_format="8bit")
        for _ in range(3)
    )
    for source, target in zip(train(first, 3), params_of(second), strict=True):
        target.data.copy_(source)
    second.load_state_dict(through_a_file(first.state_dict()))
    train(second, [3])
    module = torch.get_device_module(device)
    module.synchronize()
    with module.stream(module.Stream()):
        train(second, range(4, 6))
    module.synchronize()
    assert_equal(params_of(second), train(unbroken, 6))


def offloaded_state_gives_the_same_bits_and_leaves_the_device(device, backend):
    shapes, options = [(1100, 192), (101, 77), (200_001,)], {"state_format": "8bit", "backend": backend}
    offloaded, plain = (
        RULES["Lamb"].build(on(device, shapes, torch.bfloat16), offload=each, **options)
        for each in (True, False)
    )
    assert_equal(train(offloaded, 4), train(plain, 4))
    assert all(
        each.is_cpu for own in offloaded.state.values() for each in own.values() if torch.is_tensor(each)
    )


def parameters_on_several_devices_share_one_norm_and_one_d(device):
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    spread = [torch.nn.Parameter(w.detach().to(devices[i % len(devices)])) for i, w in enumerate(weights())]
    optimizer, reference = (RULES["Prodigy"].build(each, max_grad_norm=0.5) for each in (spread, weights()))
    assert_follows(train(optimizer, 5), train(reference, 5), weights(), 1e-4)


def jobs():
    """AdamW and Lion in every storage come first, and then each other rule in two."""
    storages = list(STORAGES)
    pairs = [(name, storage) for name in ("AdamW", "Lion") for storage in storages]
    for turn in (0, 3):
        others = (name for name in RULES if name not in ("AdamW", "Lion"))
        pairs += [(name, storages[(index + turn) % len(storages)]) for index, name in enumerate(others)]
    kernels = [Job(f"equals the CPU, {' '.join(pair)}", kernels_equal_the_cpu, pair) for pair in pairs]
    captured = [("AdamW", "bf16-8bit"), ("Prodigy", "fp32"), ("Muon", "fp32")]
    return [
        *kernels[: 2 * len(storages)],
        *(Job(f"no waiting, {n}", the_host_does_not_wait, (n,)) for n in ("Adafactor", "Prodigy", "Lamb")),
        *(Job(f"CUDA graph, {' '.join(pair)}", a_cuda_graph_replays_the_step, pair) for pair in captured),
        Job("resume on another stream", a_resumed_run_on_another_stream_has_the_same_bits),
        *(
            Job(f"offload, {each}", offloaded_state_gives_the_same_bits_and_leaves_the_device, (each,))
            for each in ("auto", "eager")
        ),
        Job("several devices", parameters_on_several_devices_share_one_norm_and_one_d),
        *kernels[2 * len(storages) :],
    ]
