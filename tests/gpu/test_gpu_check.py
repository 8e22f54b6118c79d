"""`make gpu-check` on a CPU, in a Python that has none of the packages that a GPU's machine may lack."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from gpu_check import jobs

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
ABSENT = ("pytest", "hypothesis", "typer", "rich", "yaml", "matplotlib", "llvmlite", "psutil", "bitsandbytes")
ONE_OF_EACH_KIND = (
    *("AdamW bf16-8bit", "no waiting, Prodigy", "stream", "devices"),
    *("speed, adagrad", "speed, adamw-host-10", "first step", "sweep, adamw threads"),
)


@pytest.mark.parametrize("only", [ONE_OF_EACH_KIND, pytest.param((), marks=pytest.mark.exhaustive)])
def test_it_runs_with_only_torch_triton_and_numpy(only, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    report = tmp_path / "report.jsonl"
    arguments = f"--device cpu --minutes 20 --report {report} " + " ".join(f"'{word}'" for word in only)
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = {result["check"]: result for result in map(json.loads, report.read_text().splitlines())}
    assert {result["outcome"] for result in results.values()} == {"ok"}
    assert all(any(word in check for check in results) for word in only)
    assert {"kernel", "host", "t_kernel", "floor", "first_step"} <= results["speed, adagrad"].keys()
    assert list(results["sweep, adamw threads"]["shares"]) == ["128", "64", "256"]


def _misbehave(device, how):
    return {"raises": lambda: 1 / 0, "dies": lambda: os._exit(9), "hangs": lambda: time.sleep(99), "": dict}[
        how
    ]()


def test_a_check_that_raises_dies_or_runs_late_is_a_line_of_the_report():
    results = []
    runner = jobs.Runner("cpu", results.append)
    runner._context = jobs.multiprocessing.get_context("fork")
    runner.run([jobs.Job(how, _misbehave, (how,)) for how in ("raises", "dies", "")], time.monotonic() + 60)
    runner.run([jobs.Job(how, _misbehave, (how,)) for how in ("hangs", "")], time.monotonic() + 0.3)
    assert [(result["outcome"], result["summary"]) for result in results] == [
        ("FAILED", "ZeroDivisionError: division by zero"),
        ("FAILED", "the process died with exit code 9"),
        ("ok", ""),
        *[("skipped", "out of time")] * 2,
    ]
