"""A process in which `backend="triton"` takes CPU tensors to an emulated NVIDIA GPU."""

import contextlib
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from types import SimpleNamespace
from unittest import mock

import torch

from ptx.library import Library

library = functools.cache(Library)


@contextlib.contextmanager
def _plugged_in(folder, gpu):
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    os.environ.pop("TRITON_INTERPRET", None)
    libcuda = library(folder)  # before anything can load a real one
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from ravine._backends import select
    from ravine._backends.triton import backend, build

    driver, compiled = CudaDriver(), build.binary
    driver.get_current_device = lambda: 0
    driver.get_device_capability = lambda _: divmod(int(gpu.removeprefix("sm_")), 10)
    triton.runtime.driver.set_active(driver)

    def binary(*arguments):
        result = compiled(*arguments)
        libcuda.add(result.asm["cubin"], result.asm["ptx"])
        return result

    def for_cpu(text):
        return build.for_gpu([text], torch.device("cpu"), select._load("triton").tuning)

    # The back end takes CPU tensors if it sees the interpreter on. Triton itself must see it off.
    knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=True))
    select._load.cache_clear()
    with (
        mock.patch.object(backend, "triton", SimpleNamespace(__version__=triton.__version__, knobs=knobs)),
        mock.patch.multiple(build, binary=binary, for_interpreter=for_cpu),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        yield libcuda


def _call(folder, gpu, function, arguments, options):
    with _plugged_in(folder, gpu) as libcuda:
        before, result = libcuda.launches, function(*arguments, **options)
        assert libcuda.launches > before, "no kernel was launched"
        return result


def _run_ptx(folder, ptx, array, threads, shared):
    library(folder).run(ptx, array, threads, shared)
    return array


class Emulator:
    """Builds into `folder`. A kernel that crashes fails one call, and the next gets a new process."""

    def __init__(self, folder):
        self._folder, self._pool = folder, None

    def call(self, gpu, function, *arguments, **options):
        """The result of a module-level function, given a back end that has not yet tried any kernel."""
        return self._submit(_call, gpu, function, arguments, options)

    def run_ptx(self, ptx, array, threads=32, shared=0):
        """A NumPy array after one block of a kernel that takes its address."""
        return self._submit(_run_ptx, ptx, array, threads, shared)

    def _submit(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, self._folder, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None
