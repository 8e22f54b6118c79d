"""Step times, the first step, and a sweep of launch settings. On a CPU, all are cut down to a trial run."""

import dataclasses
import os
import tempfile

import torch

from gpu_check.jobs import Job
from ravine._backends import select
from ravine._bench.cases import CASES
from ravine._bench.run import Bench, default_model
from ravine._bench.shapes import workload
from ravine._bench.timing import Stream, first_step_seconds, interleaved

FIRST_ROWS = ("adamw", "adamw-bf16", "adamw-8bit", "adamw-lora", "lion", "lamb", "adamw-host", "adamw-demo")
LATER_ROWS = (
    *(
        "adamw-8bit-offload",
        "prodigy",
        "adafactor",
        "lion-8bit",
        "adamw-4bit",
        "adamw-host-10",
        "adamw-host-experts",
    ),
    *("adamw-host-backward", "lamb-lora", "sgd", "adagrad", "schedule-free", "muon", "lion-eager"),
)
# One at a time, around the defaults.
SWEPT = {"patches": (2, 4, 16, 32), "threads": (64, 256), "run": (16, 8), "registers": (128, 96, 64)}


def machine(device):
    import triton

    is_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if is_gpu else "CPU"
    free = f", {torch.cuda.mem_get_info(device)[0] / 1e9:.0f} GB free" if is_gpu else ""
    return {"summary": f"{name}{free}; torch {torch.__version__}, Triton {triton.__version__}"}


def row(device, name):
    model, seconds = (default_model(device), 0.3) if device.type == "cuda" else ("tiny", 0)
    row = Bench(device, model, seconds, peers=True, compiled=False).row(name)
    parts = [
        f"{row.shapes}, {row.seconds / row.t:.2f} T",
        f"kernels {1e3 * row.kernel:.3f} ms, host {1e3 * row.host:.3f} ms",
        f"{row.floor / row.kernel:.0%} of {row.bandwidth / 1e9:.0f} GB/s",
        f"first step {row.first_step:.1f} s",
        f"torch fused AdamW: kernels {1e3 * row.t_kernel:.3f} ms, host {1e3 * row.t_host:.3f} ms",
        *(f"{label} {seconds / row.t:.2f} T" for label, seconds in row.peers.items()),
        *(f"{label} fails" for label in row.failed_peers),
    ]
    return {"summary": "; ".join(parts), **dataclasses.asdict(row)}


def first_step(device, name):
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        cold, cached = (first_step_seconds(name, device) for _ in range(2))
    return {"summary": f"{cold:.2f} s, and {cached:.2f} s on a second run", "cold": cold, "cached": cached}


def sweep(device, name, option):
    """The kernels write in place, so this steps scratch tensors and never a model's."""
    case = CASES[name]
    if device.type == "cuda":
        params = workload("gpt2" if default_model(device) != "tiny" else "tiny", case.dtype, device).params
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        params = workload("host, 10 tensors", case.dtype, device).params[:1]
    from ravine._backends.triton.backend import TritonBackend
    from ravine._backends.triton.source import Tuning

    steps = {}
    for value in (getattr(Tuning(), option), *SWEPT[option]):
        select._load = lambda _, backend=TritonBackend(Tuning(**{option: value})): backend  # noqa: B008
        steps[f"{value}"] = case.build(params, backend="triton").step
        steps[f"{value}"]()
    weights = sum(param.numel() for param in params)
    stream = Stream(device, 2 * weights)
    times = interleaved(stream, steps, lambda: None, 0.1 * (device.type == "cuda"))
    floor = case.bytes_moved * weights / stream.bytes_moved * times["stream"].kernel
    shares = {value: floor / times[value].kernel for value in steps}
    summary = ", ".join(f"{value}: {share:.0%}" for value, share in shares.items())
    return {"summary": f"share of bandwidth, the default first. {summary}", "shares": shares}


def jobs():
    return [
        *(Job(f"speed, {name}", row, (name,)) for name in FIRST_ROWS),
        Job("first step, adamw8bit", first_step, ("adamw8bit",)),
        *(Job(f"sweep, {n} {each}", sweep, (n, each)) for n in ("adamw-8bit", "adamw") for each in SWEPT),
        *(Job(f"speed, {name}", row, (name,)) for name in LATER_ROWS),
    ]
