"""Through torchrun and accelerate, as users start a sharded run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from sharded_model import gathered
from table import RULES, assert_follows, gradient, params_of
from torch import nn
from torch.distributed.tensor import DTensor

EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp2_lamb.py"


def torchrun(ranks, *arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=localhost:0",
    ]
    done = subprocess.run(
        [*command, "--local-addr=localhost", f"--nproc-per-node={ranks}", *map(str, arguments)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.exhaustive
def test_the_example_learns_and_resumes_on_another_number_of_ranks(tmp_path):
    def losses(ranks, steps):
        output = torchrun(ranks, EXAMPLE, "--steps", steps, "--every", 5, "--checkpoints", tmp_path)
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    first, second = losses(2, 10), losses(1, 15)
    assert (list(first), list(second)) == ([5, 10], [15])
    assert first[5] > first[10] > second[15] + 0.1


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(96, 51), nn.Tanh(), nn.Linear(51, 3))


def _through_accelerate():
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin

    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2")
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank()))
    accelerator = Accelerator(cpu=True)
    # accelerate chooses FSDP only on accelerators. Told to, it runs the same code on a CPU.
    accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, cpu_ram_efficient_loading=False
    )

    runs = [(model, RULES["Lamb"].build(model.parameters(), eps=1e-4)) for model in (network(), network())]
    runs[0] = accelerator.prepare(*runs[0])
    for model, optimizer in runs:
        for step in range(5):
            model(gradient((8, 96), step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert all(isinstance(param, DTensor) for param in params_of(runs[0][1]))
    assert_follows(*(gathered(model.parameters()) for model, _ in runs), network().parameters(), 1e-4)


def test_accelerate_shards_the_parameters_after_the_optimizer_is_built(ranks):
    ranks[2].run(_through_accelerate)
    ranks[2].kill()  # accelerate leaves global state behind
