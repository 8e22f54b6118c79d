"""Encodes and decodes state outside a step."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ravine._backends import select
from ravine._backends.devices import Uploads
from ravine._backends.interface import Active, Tensors
from ravine._engine.counts import Clock
from ravine._engine.host import HostProgram, Leaves
from ravine._engine.layout import Layout, torch_dtype
from ravine._engine.linear import Output, linearise
from ravine._expressions.expr import Space, Stored, where
from ravine._expressions.functions import to_bits
from ravine._expressions.kernel import Kernel
from ravine._formats.floats import Float
from ravine._formats.noise import noise
from ravine._formats.roles import Format, Role, codes_for, stored_root


class Encoded(NamedTuple):
    """One of a rule's states as this rank holds it: a tensor for each of the format's arrays."""

    format: Format
    parts: tuple[Tensor, ...]
    squares: "Encoded | None" = None  # the second moment, for a format that is relative to it

    def arrays(self, name: str) -> dict[Stored, Tensor]:
        own = dict(zip(self.format.arrays(name), self.parts, strict=True))
        return own | (self.squares.arrays(f"{name} squares") if self.squares else {})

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


def convert(
    source: Encoded,
    target: Encoded,
    layout: Layout,
    seed: Callable[[], Leaves] | None = None,
    backend: str = "eager",
) -> None:
    """Without a seed the rounding noise is always the same, so that loading gives one result. Another back
    end than the eager one needs plain, contiguous tensors."""
    if (device := target.parts[0].device).type == "meta":
        return
    tensors, block = source.arrays("old") | target.arrays("new"), target.format.arrays("")[-1].span
    kernel, arrays, host = _conversion(source.formats, target.formats, block if block > 1 else 0)
    operands = [
        Tensors([tensors[array]], np.array([backend != "eager" and tensors[array].data_ptr()], np.int64))
        for array in arrays
    ]
    leaves = seed() if seed and host.leaves else dict.fromkeys(host.leaves, np.float64(0))
    _, launch = select.bind(backend, kernel, [layout.element_grid()], device)
    launch(operands, host(leaves, Uploads(device)), Active.of([0]))


class Quantized(NamedTuple):
    """What a `Dequantized` tensor reads and writes."""

    value: Encoded
    layout: Layout
    clock: Clock
    relatives: tuple[Encoded, ...] = ()  # the states whose codes are relative to this one

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.value.parts

    @property
    def tensors(self) -> list[Tensor]:
        return [part for each in (self.value, *self.relatives) for part in each.arrays("").values()]

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(
            self.layout.local_shape, dtype=getattr(torch, self.layout.precision), device=device
        )

    def read(self) -> Tensor:
        floats = self.empty(self.parts[0].device)
        convert(self.value, Encoded(Float(self.layout.precision), (floats,)), self.layout)
        return floats

    def write(self, value: Tensor) -> None:
        """The relatives keep their values."""
        others = [self._replace(value=each).read() for each in self.relatives]
        for floats, target in zip((value, *others), (self.value, *self.relatives), strict=True):
            convert(
                Encoded(Float(self.layout.precision), (floats,)), target, self.layout, self.clock.for_an_edit
            )

    def to(self, device: torch.device) -> Self:
        return self._replace(value=self.value.to(device), relatives=())
