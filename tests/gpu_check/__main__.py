"""Runs the checks, most important first, and appends each result to the report as it comes."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from gpu_check import correctness, speed
from gpu_check.jobs import Job, Runner

# Compiling takes a core, and each process some 600 MB of the GPU.
MOST_AT_ONCE = 12
# Of the time. What is then still waiting for the compiler gives way to the timings.
SHARE_FOR_CORRECTNESS = 0.45


def main():
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("only", nargs="*", help="Run only the checks whose names contain one of these.")
    parser.add_argument("--device", default="cuda", help="cpu tries this script itself, on small tensors.")
    parser.add_argument("--minutes", type=float, default=7.5, help="What has not run by then is skipped.")
    parser.add_argument(
        "--report", type=Path, default="gpu-check.jsonl", help="A line of JSON for each check."
    )
    options = parser.parse_args()
    start, seconds, results = time.monotonic(), 60 * options.minutes, []

    def chosen(jobs):
        return [job for job in jobs if any(word in job.name for word in options.only or [""])]

    with options.report.open("w", buffering=1) as report:

        def record(result):
            results.append(result)
            report.write(json.dumps(result) + "\n")
            print(f"{result['outcome']:7} {result['check']}: {result['summary']}", flush=True)

        runner = Runner(options.device, record)
        runner.run([Job("machine", speed.machine)], start + seconds)
        if results[0]["outcome"] == "ok":
            at_once = min(MOST_AT_ONCE, os.cpu_count())
            runner.run(chosen(correctness.jobs()), start + SHARE_FOR_CORRECTNESS * seconds, at_once)
            runner.run(chosen(speed.jobs()), start + seconds)
    outcomes = [result["outcome"] for result in results]
    counts = ", ".join(f"{outcomes.count(each)} {each}" for each in ("ok", "FAILED", "skipped"))
    print(f"{counts} in {time.monotonic() - start:.0f} s. The report is in {options.report}.")
    return "FAILED" in outcomes


if __name__ == "__main__":
    sys.exit(main())
