"""Encodes and decodes state outside a step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import Uploads
from ravine._backends.eager.backend import EAGER
from ravine._backends.interface import Active, Tensors
from ravine._engine.counts import Clock
from ravine._engine.host import HostProgram, Leaves
from ravine._engine.layout import Layout, torch_dtype
from ravine._engine.linear import Output, linearise
from ravine._expressions.expr import Space, Stored
from ravine._expressions.kernel import Kernel
from ravine._formats.floats import Float
from ravine._formats.noise import noise
from ravine._formats.roles import Format, Role, state_format


class Encoded(NamedTuple):
    """One of a rule's states as this rank holds it: a tensor for each of the format's arrays."""

    format: Format
    parts: tuple[Tensor, ...]

    def arrays(self, name: str) -> dict[Stored, Tensor]:
        return dict(zip(self.format.arrays(name), self.parts, strict=True))


def format_of(codes: Any, role: Role, layout: Layout) -> Format | None:
    """The format in which these are the codes of a parameter of this layout, if there is one."""
    bits = "8bit" if getattr(codes, "shape", None) == layout.shape else "4bit"
    found = state_format(role, bits, "float32", layout.possible_block)
    first, *scales = found.arrays("")
    is_alike = scales and isinstance(codes, Tensor) and codes.dtype == torch_dtype(first)
    return found if is_alike and codes.shape == layout.array_shape(first, layout.shape) else None


@functools.cache
def _conversion(source: Format, target: Format) -> tuple[Kernel, tuple[Stored, ...], HostProgram]:
    encoded = target.encode(source.decode("old"), noise(0))
    writes = [Output("store", *pair) for pair in zip(target.arrays("new"), encoded, strict=True)]
    is_wide = any(array.dtype == "float64" for array in (*source.arrays("old"), *target.arrays("new")))
    kernel, arrays, scalars = linearise(writes, Space.ELEMENTS, "float64" if is_wide else "float32", {})
    return kernel, arrays, HostProgram(scalars)


def convert(
    source: Encoded, target: Encoded, layout: Layout, seed: Callable[[], Leaves] | None = None
) -> None:
    """Without a seed the rounding noise is always the same, so that loading gives one result."""
    if (device := target.parts[0].device).type == "meta":
        return
    tensors, (kernel, arrays, host) = (
        source.arrays("old") | target.arrays("new"),
        _conversion(source.format, target.format),  # type: ignore[arg-type]
    )
    operands = [Tensors([tensors[array]], np.zeros(1, np.int64)) for array in arrays]
    leaves = seed() if seed and host.leaves else dict.fromkeys(host.leaves, np.float64(0))
    launch = EAGER.bind(kernel, [layout.grid(Space.ELEMENTS)], device)
    launch(operands, host(leaves, Uploads(device)), Active.of([0]))


class Quantized(NamedTuple):
    """What a `Dequantized` tensor reads and writes."""

    value: Encoded
    layout: Layout
    clock: Clock

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.value.parts

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(
            self.layout.local_shape, dtype=getattr(torch, self.layout.precision), device=device
        )

    def read(self) -> Tensor:
        floats = self.empty(self.parts[0].device)
        convert(self.value, Encoded(Float(self.layout.precision), (floats,)), self.layout)
        return floats

    def write(self, value: Tensor) -> None:
        convert(
            Encoded(Float(self.layout.precision), (value,)), self.value, self.layout, self.clock.for_an_edit
        )

    def to(self, device: torch.device) -> Self:
        return self._replace(value=self.value._replace(parts=tuple(part.to(device) for part in self.parts)))
