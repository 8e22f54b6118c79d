"""Picks the back end for a device, and falls back where the user left the choice open."""

import functools
import importlib
import warnings
from collections.abc import Sequence

import torch

from ravine._backends.eager.backend import EAGER
from ravine._backends.gathering import GatheringLaunch, padded_grids
from ravine._backends.interface import Backend, BackendUnavailableError, Launch, RowLaunch
from ravine._backends.tables import TableBackend
from ravine._compiler.kernel import Grid, Kernel

BACKENDS = ("auto", "eager", "llvm", "triton")
_AUTOMATIC = {"cpu": "llvm", "cuda": "triton"}
_CLASSES = {"llvm": "LlvmBackend", "triton": "TritonBackend"}
_warned: set[str] = set()


@functools.cache
def _load(name: str) -> Backend:
    """Imported on first use: `import ravine` stays light, and works without the compiler."""
    try:
        module = importlib.import_module(f"ravine._backends.{name}.backend")
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(f"it does not import ({error})") from error
    backend: Backend = getattr(module, _CLASSES[name])()
    return backend


def bind(requested: str, kernel: Kernel, grids: Sequence[Grid], device: torch.device) -> tuple[str, Launch]:
    """The name of the back end that will run the kernel, and its launch."""
    name = _AUTOMATIC.get(device.type, "eager") if requested == "auto" else requested
    if name != "eager":
        try:
            return name, _load(name).bind(kernel, grids, device)
        except BackendUnavailableError as error:
            if requested != "auto":
                remedy = 'Pass backend="auto" or "eager".'
                raise ValueError(f"backend={name!r} cannot run on {device}: {error}. {remedy}") from error
            if name not in _warned:
                _warned.add(name)
                text = f"ravine's {name} back end cannot run on {device}: {error}."
                warnings.warn(f"{text} Using the slower eager one.", RuntimeWarning, stacklevel=2)
    return "eager", EAGER.bind(kernel, grids, device)


def bind_rows(requested: str, kernel: Kernel, table: Grid, device: torch.device, in_place: bool) -> RowLaunch:
    """`in_place` is for contiguous tensors that the LLVM back end already steps with this kernel."""
    if in_place and isinstance(backend := _load("llvm"), TableBackend):
        return backend.bind_rows(kernel, table, device)
    grids = padded_grids(kernel, table)
    return GatheringLaunch(kernel, bind(requested, kernel, grids, device)[1], len(grids))
