"""Turns printed source into something to launch: a GPU binary, or a function for Triton's interpreter."""

import hashlib
import linecache
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

from ravine._backends.devices import current_stream
from ravine._backends.triton.intrinsics import BY_TARGET, PORTABLE
from ravine._backends.triton.source import Tuning

# Takes the number of tiles, and the arguments of this signature.
Launcher = Callable[[int, Tensor, Tensor, Tensor, int, int], None]
_TABLES = {"tiles": "*i64", "tensors": "*i64", "scalars": "*i32"}
_SIGNATURE = _TABLES | {"first_tile": "i32", "first_tensor": "i32"}


def _function(source: str, **functions: Any) -> Any:
    # Triton reads a function's text back through `inspect`, which looks in linecache.
    name = f"<ravine {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    names = {"__name__": __name__, "tl": tl, **functions}
    exec(compile(source, name, "exec"), names)
    return names["ravine_stage"]


def binary(source: str, target: Any, tuning: Tuning) -> Any:
    """Compiles for a `GPUTarget`, which need not be present. Triton keeps the result on disk."""
    functions = {name: triton.JITFunction(f) for name, f in (PORTABLE | BY_TARGET[target.backend]).items()}
    function = triton.JITFunction(_function(source, **functions))
    # Both keep denormals, as every back end does.
    for_cuda = {"enable_reflect_ftz": False, "maxnreg": tuning.registers}
    options = {
        "num_warps": tuning.threads // target.warp_size,
        "num_stages": 1,
        "enable_fp_fusion": False,  # Every back end rounds a product before adding to it,
        "sanitize_overflow": False,  # and lets integers wrap.
        **(for_cuda if target.backend == "cuda" else {"allow_flush_denorm": False}),
    }
    return triton.compile(ASTSource(function, _SIGNATURE), target=target, options=options)


def for_gpu(sources: Iterable[str], device: torch.device, tuning: Tuning) -> Launcher:
    """Of the first source that spills no register, or else the last."""
    with torch.cuda.device(device):
        for source in sources:
            compiled = binary(source, triton.runtime.driver.active.get_current_target(), tuning)
            compiled[1, 1, 1]  # This loads it, and launches nothing.
            if not compiled.n_spills:
                break

    def launch(count: int, *arguments: Tensor | int) -> None:
        with torch.cuda.device(device.index):
            compiled[count, 1, 1](*arguments, stream=current_stream(device))

    return launch


def for_interpreter(source: str) -> Launcher:
    from triton.runtime.interpreter import InterpretedFunction

    # The interpreter hands a reduction to NumPy only if it knows the combiner.
    combiners = {"add": tl.standard._sum_combine, "larger": tl.standard._elementwise_max}
    function = InterpretedFunction(_function(source, **PORTABLE | combiners))

    def launch(count: int, *arguments: Tensor | int) -> None:
        with np.errstate(all="ignore"):
            function[(count,)](*arguments)

    return launch
