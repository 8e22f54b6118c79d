"""Through torchrun and accelerate, as users start a sharded run."""

import os
import re
import subprocess
import sys
from pathlib import Path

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


def test_the_example_learns_and_resumes_on_another_number_of_ranks(tmp_path):
    def losses(ranks, steps):
        output = torchrun(ranks, EXAMPLE, "--steps", steps, "--every", 5, "--checkpoints", tmp_path)
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    first, second = losses(2, 10), losses(1, 15)
    assert (list(first), list(second)) == ([5, 10], [15])
    assert first[5] > first[10] > second[15] + 0.1
