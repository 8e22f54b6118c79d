"""Turns printed source into something to launch: a GPU binary, or a function for Triton's interpreter."""

import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

from ravine._backends.triton.source import Tuning

# Takes the number of tiles, and the tables of tiles, tensors and scalars.
Launcher = Callable[[int, Tensor, Tensor, Tensor], None]
_SIGNATURE = {"tiles": "*i64", "tensors": "*i64", "scalars": "*i32"}


def _add(a, b):  # type: ignore[no-untyped-def]
    return a + b


def _larger(a, b):  # type: ignore[no-untyped-def]
    return tl.maximum(a, b)


def _function(source: str, add: Any, larger: Any) -> Any:
    # Triton reads a function's text back through `inspect`, which looks in linecache.
    name = f"<ravine {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    names = {"__name__": __name__, "tl": tl, "add": add, "larger": larger}
    exec(compile(source, name, "exec"), names)
    return names["ravine_stage"]


def binary(source: str, target: Any, tuning: Tuning) -> Any:
    """Compiles for a `GPUTarget`, which need not be present. Triton keeps the result on disk."""
    function = triton.JITFunction(_function(source, triton.JITFunction(_add), triton.JITFunction(_larger)))
    # Both keep denormals, as every back end does.
    own = {"enable_reflect_ftz": False, "maxnreg": tuning.registers}
    options = {
        "num_warps": tuning.threads // target.warp_size,
        "num_stages": 1,
        "enable_fp_fusion": False,  # Every back end rounds a product before adding to it,
        "sanitize_overflow": False,  # and lets integers wrap.
        **(own if target.backend == "cuda" else {"allow_flush_denorm": False}),
    }
    return triton.compile(ASTSource(function, _SIGNATURE), target=target, options=options)


def for_gpu(source: str, device: torch.device, tuning: Tuning) -> Launcher:
    with torch.cuda.device(device):
        compiled = binary(source, triton.runtime.driver.active.get_current_target(), tuning)

    def launch(count: int, *tables: Tensor) -> None:
        with torch.cuda.device(device):
            compiled[count, 1, 1](*tables, stream=torch.cuda.current_stream(device).cuda_stream)

    return launch


def for_interpreter(source: str) -> Launcher:
    from triton.runtime.interpreter import InterpretedFunction

    # The interpreter hands a reduction to NumPy only if it knows the combiner.
    function = InterpretedFunction(_function(source, tl.standard._sum_combine, tl.standard._elementwise_max))

    def launch(count: int, *tables: Tensor) -> None:
        with np.errstate(all="ignore"):
            function[(count,)](*tables)

    return launch
