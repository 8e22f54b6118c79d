"""Runs one compiled function on several threads at once."""

import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_forked = False


@functools.cache
def _openmp() -> Any:
    """torch's own OpenMP: its workers spin after a backward pass, and would fight a second pool."""
    if sys.platform != "linux" or _forked:
        return None
    try:
        parallel = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (Function, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="ravine")


def _forget_threads() -> None:
    """A forked child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _forked
    _forked = True
    _openmp.cache_clear()
    _pool.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_threads)


def run(function: Any, argument: int, threads: int) -> None:
    if threads == 1:
        function(argument)
    elif parallel := _openmp():
        parallel(function, argument, threads, 0)
    else:
        others = [_pool().submit(function, argument) for _ in range(threads - 1)]
        try:
            function(argument)
        finally:  # Even on Ctrl-C, the tensors must outlive the threads that write to them.
            for other in others:
                other.result()
