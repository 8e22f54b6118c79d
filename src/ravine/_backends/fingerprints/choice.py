"""Uses the compiled reader only where it has shown that it sees what torch's Python interface sees."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ravine import _torch
from ravine._backends.fingerprints import portable
from ravine._backends.fingerprints.fields import DTYPES
from ravine._backends.interface import BackendUnavailableError
from ravine._torch import without_dispatch_modes

Reader = Callable[[list[Any]], portable.Fingerprints]
# Elsewhere a field may have moved, and reading it could crash. `make test-newest-torch` tries the next.
TESTED_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")


class _Elsewhere(torch.Tensor):
    """Has any device, and no memory."""

    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]


def is_sound(read: Reader) -> bool:
    def square(dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(20, dtype=dtype, device="cpu")[3:19].view(4, 4)

    first, freed, shrunk = square(), square(), square()
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(19 * 4 - 1)
    dense = [*map(square, DTYPES), first.T, first[:3], first.view(-1), first[None], torch.nn.Parameter(first)]
    lazy = [_torch.negated_view(first), _torch.lazy_clone(square())]
    devices = torch.device("meta", 0), torch.device("meta", 1)
    others = [_Elsewhere._make_wrapper_subclass(_Elsewhere, (4, 4), device=device) for device in devices]
    digests, addresses = read([*dense, *lazy, *others]).tolist()
    return (
        len({0, *digests}) == len(digests) + 1
        and addresses[: len(dense)] == [tensor.data_ptr() for tensor in dense]
        and read([torch.empty(4, 4, dtype=torch.float32, device="cpu")])[0, 0] == digests[0]
        and not read([None, 1.0, freed, shrunk, square().to_sparse()])[0].any()
    )


@functools.cache
def reader() -> Reader:
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        return portable.fingerprints
    try:
        from ravine._backends.fingerprints.compiled import CompiledReader

        with without_dispatch_modes(), torch.inference_mode(False):
            if is_sound(compiled := CompiledReader()):
                return compiled
    except (ImportError, OSError, BackendUnavailableError, LookupError, AttributeError):
        pass  # The other is only slower.
    return portable.fingerprints
