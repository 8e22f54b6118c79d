"""Builds the stand-in for libcuda, and translated kernels for it to run."""

import ctypes
import hashlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from ptx.translation import Translation

_HERE = Path(__file__).parent


def missing():
    """Why the emulator cannot run here, if so."""
    if sys.platform != "linux" or not importlib.util.find_spec("triton"):
        return "the PTX emulator needs Linux and Triton"
    probe = ["gcc", "-fsyntax-only", "-xc", "-"]
    if not shutil.which("gcc") or subprocess.run(probe, input=b"_Float16 x;", capture_output=True).returncode:
        return "the PTX emulator needs gcc 12 or later"
    return None


def _compile(path, *arguments):
    flags = ["-shared", "-fPIC", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", f"-I{_HERE}"]
    subprocess.run(["gcc", *flags, *arguments, "-o", path, "-lm"], check=True)


class Library:
    """Only a process of its own may load this: nothing else can have the name libcuda afterwards."""

    def __init__(self, folder):
        self._folder, self._path = folder, folder / "libcuda.so.1"
        if not self._path.exists():
            headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
            _compile(self._path, "-O2", f"-I{headers}", "-Wl,-soname,libcuda.so.1", *_HERE.glob("*.c"))
            (folder / "libcuda.so").symlink_to(self._path)
        self._driver = ctypes.CDLL(str(self._path), ctypes.RTLD_GLOBAL)
        self._driver.run_grid.restype = ctypes.c_char_p

    @property
    def launches(self):
        return ctypes.c_uint64.in_dll(self._driver, "launches").value

    def _kernel(self, ptx):
        translation = Translation(ptx)
        path = self._folder / f"{hashlib.sha256(translation.source.encode()).hexdigest()}.so"
        if not path.exists():
            path.with_suffix(".c").write_text(translation.source)
            _compile(path, "-O0", "-w", path.with_suffix(".c"), self._path)
        return ctypes.CDLL(str(path)).kernel, len(translation.registers)

    def add(self, cubin, ptx):
        """When Triton loads and launches this cubin, the PTX runs."""
        self._driver.add_module(cubin, ctypes.c_size_t(len(cubin)), *self._kernel(ptx))

    def run(self, ptx, array, threads, shared=0):
        """Runs one block, without Triton. The kernel's parameter is the address of the NumPy array."""
        parameters = ctypes.pointer(ctypes.pointer(ctypes.c_uint64(array.ctypes.data)))
        if failure := self._driver.run_grid(*self._kernel(ptx), 1, threads, shared, parameters):
            raise RuntimeError(failure.decode())
