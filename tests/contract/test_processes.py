"""Threads, fork, Ctrl-C and machines that lack something."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod

import psutil
import pytest
import torch
from table import RULES, STORAGES, assert_equal, flat, params_of, train, weights

import ravine
from ravine._backends import select
from ravine._runtime.stepping import BucketStep

LARGE = [(512, 512), (37,)]  # enough for two threads


def trained(name):
    return flat(train(RULES[name].build(weights(LARGE), state_format="8bit"), 5))


def test_two_optimizers_on_two_threads(threads):
    threads(2)
    names = ["Lamb", "Prodigy", "Lamb", "Adafactor"]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(trained, names))
    assert_equal(results, map(trained, names))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_steps_on_threads_of_its_own(threads):
    threads(2)
    optimizer = RULES["Lamb"].build(weights(LARGE))
    (param, _) = train(optimizer, 2)
    ours, theirs = multiprocessing.Pipe()

    def child():  # NumPy from here on: torch's own parallel operations hang after a fork.
        optimizer.step()
        theirs.send(param.detach().numpy().sum())

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    optimizer.step()
    assert ours.poll(60)
    assert ours.recv() == param.detach().numpy().sum()


@pytest.fixture
def ctrl_c(monkeypatch):
    """Has the next stage end in so many presses."""
    run = BucketStep.run

    def interrupted(self, stage, times):
        monkeypatch.undo()
        run(self, stage)
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    yield lambda times: monkeypatch.setattr(BucketStep, "run", partialmethod(interrupted, times=times))
    signal.signal(signal.SIGINT, before)


@pytest.mark.filterwarnings("error")
def test_ctrl_c_waits_for_the_end_of_the_step(ctrl_c):
    optimizer, twin = (RULES["Prodigy"].build(weights()) for _ in range(2))
    ctrl_c(1)
    with pytest.raises(KeyboardInterrupt):
        train(optimizer, 1)
    assert_equal(params_of(optimizer), train(twin, 1))
    assert optimizer.state_dict()["param_groups"] == twin.state_dict()["param_groups"]


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_checkpoint_after_half_a_step_says_so(ctrl_c, one_by_one):
    optimizer = RULES["Lamb"].build(weights())
    params = train(optimizer, 1)
    good = optimizer.state_dict()
    ctrl_c(2)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step_parameter(params[0]) if one_by_one else optimizer.step()
    for later in (optimizer.step, optimizer.state_dict):
        with pytest.warns(RuntimeWarning, match="interrupted"):
            later()
    optimizer.load_state_dict(good)
    assert optimizer.state_dict()["state"].keys() == good["state"].keys()


def test_a_checkpoint_after_half_a_backward_pass_says_so():
    optimizer = ravine.AdamW(weights())
    optimizer.step_in_backward()
    params_of(optimizer)[0].sum().backward()
    with pytest.warns(RuntimeWarning, match=r"step\(\)"):
        optimizer.state_dict()


@pytest.mark.parametrize("steps", [300, pytest.param(100_000, marks=pytest.mark.exhaustive)])
def test_memory_stays_flat(steps):
    optimizer = RULES["Prodigy"].build(weights(dtype=torch.bfloat16), state_format="8bit", growth_rate=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99999)
    params = train(optimizer, 5)

    def run(count):
        for _ in range(count):
            for param in params:
                param.grad = param.grad.clone()
            optimizer.step()
            scheduler.step()
        return psutil.Process().memory_info().rss

    before = run(50)
    assert run(steps) - before < 2 << 20
    tracemalloc.start()
    run(50)
    held = tracemalloc.get_traced_memory()[0]
    run(200)
    grown = tracemalloc.get_traced_memory()[0] - held
    tracemalloc.stop()
    assert grown < 20_000


EVERY_NAME = """
import sys, warnings
for blocked in sys.argv[1:]:
    sys.modules[blocked] = None
import torch, ravine
heavy = {"llvmlite", "triton", "matplotlib", "rich", "typer", "yaml", "transformers"}
assert not {name for name in heavy if sys.modules.get(name)}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    total, backends = 0.0, set()
    for name in ("lion", "adamw8bit", "sgd4bit", "adagrad"):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 4096).view(64, 64).bfloat16())
        weight.grad = weight.detach().flip(0)
        optimizer = ravine.create(name, [weight], lr=0.1)
        optimizer.step()
        total += weight.double().square().sum().item()
        backends.update(optimizer.active_backends())
print(total, *backends, len(caught))
"""


def test_without_a_compiler_a_home_triton_or_llvmlite(tmp_path):
    bare = {"PATH": "", "HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "OMP_NUM_THREADS": "1"}
    fused, fallen_back = (
        subprocess.run(
            [sys.executable, "-c", EVERY_NAME, *blocked],
            env=bare,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        for blocked in (["triton"], ["triton", "llvmlite"])
    )
    assert fused.stdout.split()[1:] == ["llvm", "0"], fused.stderr
    assert fallen_back.stdout.split() == [fused.stdout.split()[0], "eager", "1"], fallen_back.stderr
    assert not list(tmp_path.iterdir())


WITHOUT_EXECUTABLE_MEMORY = """
import ctypes, sys
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
    sys.exit(77)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_without_executable_memory_the_eager_back_end_runs_after_one_warning():
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXECUTABLE_MEMORY + EVERY_NAME], capture_output=True, text=True
    )
    if done.returncode == 77:
        pytest.skip("this kernel cannot deny executable memory")
    assert done.stdout.split()[1:] == ["eager", "1"], done.stderr


@pytest.mark.parametrize("storage", ["fp32", "bf16-8bit"])
def test_flushing_denormals_keeps_the_kernels_and_gives_the_same_bits_on_all_threads(storage, threads):
    dtype, formats = STORAGES[storage]

    def stepped(count):
        threads(count)
        optimizer = ravine.AdamW(weights(LARGE, dtype), eps=0, **formats)
        for param, grad in zip(params_of(optimizer), grads, strict=True):
            param.grad = grad
        optimizer.step()
        assert optimizer.active_backends() == ("llvm",)
        return flat(params_of(optimizer)).nan_to_num(7)

    grads = [torch.full(shape, 1e-19, dtype=dtype) for shape in LARGE]  # with denormal squares
    usual = stepped(2)
    select._load.cache_clear()
    assert torch.set_flush_denormal(True)
    try:
        flushed = [stepped(count) for count in (1, 2)]
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(*flushed)
    assert not torch.equal(flushed[0], usual)


HANDLER_FROM_C = """
import faulthandler, signal, torch, ravine
signal.signal(signal.SIGINT, lambda *_: print("Python"))
faulthandler.register(signal.SIGINT, chain=True)
weight = torch.ones(3, requires_grad=True)
weight.grad = torch.ones(3)
ravine.Lion([weight]).step()
signal.raise_signal(signal.SIGINT)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs faulthandler.register")
def test_a_signal_handler_that_was_set_from_c_stays():
    done = subprocess.run([sys.executable, "-c", HANDLER_FROM_C], capture_output=True, text=True)
    assert done.stdout == "Python\n"
    assert "most recent call first" in done.stderr
