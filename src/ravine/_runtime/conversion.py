"""Encodes and decodes state outside a step."""

import functools
import math
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine._backends import select
from ravine._backends.devices import Uploads
from ravine._backends.eager.backend import EAGER
from ravine._backends.interface import Active, Launch, Tensors
from ravine._compiler.expr import BITS, Space, Stored, where
from ravine._compiler.functions import to_bits
from ravine._compiler.kernel import Grid, Kernel
from ravine._compiler.linear import Output, linearise
from ravine._compiler.noise import noise
from ravine._compiler.roles import Format, Role, codes_for, stored_root
from ravine._runtime.host import HostProgram, Leaves
from ravine._runtime.layout import Layout, torch_dtype
from ravine._runtime.plain import is_plain


class Encoded(NamedTuple):
    """One of a rule's states as this rank holds it: a tensor for each of the format's arrays."""

    format: Format
    parts: tuple[Tensor, ...]
    squares: "Encoded | None" = None  # the second moment, for a format that is relative to it

    def arrays(self, name: str) -> dict[Stored, Tensor]:
        arrays = dict(zip(self.format.arrays(name), self.parts, strict=True))
        return arrays | (self.squares.arrays(f"{name} squares") if self.squares else {})

    @property
    def formats(self) -> tuple[Format, ...]:
        return self.format, *(self.squares.formats if self.squares else ())

    def to(self, device: torch.device) -> "Encoded":
        parts = tuple(part.to(device) for part in self.parts)
        return Encoded(self.format, parts, self.squares and self.squares.to(device))


def format_of(codes: Any, role: Role, layout: Layout) -> Format | None:
    """The format in which these are the codes of a parameter of this layout, if there is one."""
    for each in codes_for(role, layout.possible_block) if layout.possible_block else ():
        wanted = torch_dtype(array := each.arrays("")[0]), layout.array_shape(array, layout.shape)
        if isinstance(codes, Tensor) and (codes.dtype, codes.shape) == wanted:
            return each
    return None


@functools.cache
def _conversion(
    source: tuple[Format, ...], target: tuple[Format, ...], block: int
) -> tuple[Kernel, tuple[Stored, ...], HostProgram]:
    value = source[0].decode("old")
    value = value * stored_root(source[1], "old squares") if source[1:] else value
    value = value / stored_root(target[1], "new squares") if target[1:] else value
    value = where(value == value, value, math.inf) if block else value  # Codes could lose a NaN.
    encoded = target[0].encode(value, noise(to_bits(value), block))
    writes = [Output("store", *pair) for pair in zip(target[0].arrays("new"), encoded, strict=True)]
    is_wide = any(each.arrays("")[0].dtype == "float64" for each in source + target)
    kernel, arrays, scalars = linearise(writes, Space.ELEMENTS, "float64" if is_wide else "float32", {})
    return kernel, arrays, HostProgram(scalars)


@functools.lru_cache(256)
def _compiled(kernel: Kernel, grid: Grid, thread: int) -> Launch:
    """Matrix optimizers convert on every step. A launch fills a table, so each thread has one."""
    return select.bind("auto", kernel, [grid], torch.device("cpu"))[1]


def convert(
    source: Encoded, target: Encoded, layout: Layout, seed: Callable[[], Leaves] | None = None
) -> None:
    """Without a seed the rounding noise is always the same, so that loading gives one result."""
    if (device := target.parts[0].device).type == "meta":
        return
    tensors, block = source.arrays("old") | target.arrays("new"), target.format.arrays("")[-1].span
    kernel, arrays, host = _conversion(source.formats, target.formats, block if block > 1 else 0)
    # On a GPU, a kernel could fail its first check here, in the middle of a step.
    is_compiled = layout.backend in ("auto", "llvm") and all(
        array.dtype in BITS and tensor.is_cpu and is_plain(tensor) and tensor.is_contiguous()
        for array, tensor in tensors.items()
    )
    operands = [
        Tensors([tensors[array]], np.array([is_compiled and tensors[array].data_ptr()], np.int64))
        for array in arrays
    ]
    leaves = seed() if seed and host.leaves else dict.fromkeys(host.leaves, np.float64(0))
    grid = layout.element_grid()
    launch = _compiled(kernel, grid, get_ident()) if is_compiled else EAGER.bind(kernel, [grid], device)
    launch(operands, host(leaves, Uploads(device)), Active.of([0]))
