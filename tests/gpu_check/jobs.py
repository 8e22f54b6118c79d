"""Gives each check a process of its own: a bad memory access spoils a CUDA context for good."""

import multiprocessing
import multiprocessing.connection
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

LONGEST_JOB = 150  # seconds


class Job(NamedTuple):
    """The function takes the device and the arguments. It may return figures, with a "summary" among them."""

    name: str
    function: Callable
    arguments: tuple = ()


def _work(job, device, connection):
    warnings.filterwarnings("error", "ravine's triton back end")
    try:
        figures = job.function(torch.empty(0, device=device).device, *job.arguments)
        connection.send({"outcome": "ok", "summary": "", **(figures or {})})
    except Exception as error:
        summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        connection.send({"outcome": "FAILED", "summary": summary, "traceback": traceback.format_exc()})


class Runner:
    def __init__(self, device, record):
        self._device, self._record = device, record
        # Processes are forked from one that has imported torch, and has not touched the GPU.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch._dynamo", "gpu_check.correctness", "gpu_check.speed"])

    def _start(self, job):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_work, args=(job, self._device, theirs))
        process.start()
        theirs.close()
        return ours, (job, process, time.monotonic())

    def run(self, jobs, deadline, at_once=1):
        """`deadline` is a time of `time.monotonic`."""
        waiting, running = list(jobs), {}
        while running or (waiting and time.monotonic() < deadline):
            while waiting and len(running) < at_once and time.monotonic() < deadline:
                running.update([self._start(waiting.pop(0))])
            ready = multiprocessing.connection.wait(list(running), 0.2)
            for connection, (job, process, started) in list(running.items()):
                now = time.monotonic()
                if connection in ready:
                    result = _received(connection, process)
                elif now > started + LONGEST_JOB:
                    result = {"outcome": "FAILED", "summary": f"no answer in {LONGEST_JOB} s"}
                elif now > deadline:
                    result = {"outcome": "skipped", "summary": "out of time"}
                else:
                    continue
                process.kill()
                process.join()
                del running[connection]
                self._record({"check": job.name, **result, "took": round(now - started, 1)})
        for job in waiting:
            self._record({"check": job.name, "outcome": "skipped", "summary": "out of time"})


def _received(connection, process):
    try:
        return connection.recv()
    except EOFError:
        process.join()
        return {"outcome": "FAILED", "summary": f"the process died with exit code {process.exitcode}"}
