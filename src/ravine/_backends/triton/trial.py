"""Compares a compiled kernel with the eager back end on scratch tensors, before it meets real ones.

A GPU may fuse a product with a sum, divide approximately, and flush denormals when it does. Now and then that
tips a rounding to the next code, or gives a block another scale and with it other codes.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import denormals, upload
from ravine._backends.eager.backend import EagerBackend
from ravine._backends.interface import Active, Backend, BackendUnavailableError, Tensors
from ravine._backends.triton.path import VECTOR
from ravine._backends.triton.source import Variant
from ravine._compiler.expr import is_4_bit
from ravine._compiler.kernel import Access, Grid, Kernel, Operand

_CPU = torch.device("cpu")
_MARGIN = 32  # entries around each tensor, which must not change
# At some positions, state is denormal and so is the gradient's square. Devices differ most there.
_TINY_EVERY, _TINY_GRADIENT, _DENORMAL = 7, 1e-20, 1e-39
_DRAWS = 5
_CHANNELS, _TAPS = 5, 3
_TOLERANCE = 1e-5  # of a value plus the median, since terms may cancel
_SUM_TOLERANCE = 1e-4  # of the largest sum, since the order of addition differs
_RARE = 0.02
# Codes may be off by one this often, since a compensated weight's byte is nearly as fine as fp32. Rounding
# without noise would change a quarter of them.
_NEIGHBOURS = 0.2


def _grids(variant: Variant) -> list[Grid]:
    """For each width, with a patch that is only partly filled: one that is aligned, one that is so but for
    its gradient, and an odd one. Transposed ones follow, if the variant takes them."""
    kernel, patch = variant.kernel, variant.patch
    if any(kernel.operands[index].access is Access.TENSOR for index in kernel.targets("store")):
        return [Grid(1, 1, 1)] * 3
    unit, grids, whole = max(kernel.block, VECTOR), [], patch // VECTOR * variant.run
    for width in variant.widths:
        if width == patch:
            odd = patch // 2 + 3 * kernel.block + 6 * (kernel.block > 1)
            shapes = [(1, 1, patch + whole + unit), (1, 1, odd)]
        else:
            rows, matrices = whole // width, 1 + kernel.has_rows
            short = width - kernel.block * (width > 2 * kernel.block)  # too long for a narrower path
            shapes = [(matrices, rows + 1, width), (1, rows // 2 + 1, short)]
        grids += [Grid(*shape, first=12345, row_stride=shape[2] + unit) for shape in (shapes[0], *shapes)]
    return grids + list(map(_transposed, grids * variant.has_transposed))


def _transposed(grid: Grid) -> Grid:
    """Lengthened to a whole number of slabs, in a way that keeps its path."""
    slab, grid = _CHANNELS * _TAPS, grid._replace(channels=_CHANNELS, taps=_TAPS)
    if grid.rows > 1:
        return grid._replace(rows=grid.rows + -grid.rows % slab)
    step = slab * math.gcd(grid.columns, _MARGIN)
    return grid._replace(columns=(grid.columns // step | 1) * step)


def _under_a_root(kernel: Kernel) -> set[int]:
    """These operands stay positive: processors differ in the bits of a NaN, and so in its code."""
    needed: set[int] = set()
    for number, step in reversed(list(enumerate(kernel.instructions))):
        if "sqrt" in step.op or number in needed:
            needed.update(step.args)
    return {kernel.instructions[n].value for n in needed if kernel.instructions[n].op == "load"}


def _numbers(buffer: Tensor, dtype: str) -> Tensor:
    """A row for each entry. Shifting an int8 keeps its sign."""
    parts = [buffer << 4 >> 4, buffer >> 4] if is_4_bit(dtype) else [buffer]
    return torch.stack(parts, 1).double()


def _nearer(actual: Tensor, kept: Tensor, flushed: Tensor) -> Tensor:
    """For each entry, the better of the results with denormals kept and flushed."""
    is_nearer = (actual.double() - flushed).abs() < (actual.double() - kept).abs()
    return flushed.where(is_nearer | (actual == flushed), kept)


def suspects(actual: Tensor, expected: Tensor, written: Tensor, operand: Operand, is_sum: bool) -> Tensor:
    """The entries that are off by more than a last place, or all if rounding cannot explain what differs."""
    found, wanted = _numbers(actual, operand.dtype), _numbers(expected, operand.dtype)
    differs = ~torch.isclose(found, wanted, rtol=0, atol=0, equal_nan=True)
    error, size = (found - wanted).abs().where(differs, 0), wanted.nan_to_num(0, 0, 0).abs()
    if differs[~written].any() or not error.isfinite().all():
        return torch.ones_like(written)
    if not differs.any():
        return torch.zeros_like(written)
    if actual.is_floating_point():
        slack = _SUM_TOLERANCE * size.max() if is_sum else _TOLERANCE * (size + size[written].median())
        off, far, share = error > slack, error > slack + torch.finfo(actual.dtype).eps * size, _RARE
    else:
        off, far, share = differs, error > 1, _NEIGHBOURS
    is_common = off[written].double().mean() > share or far[written].double().mean() > _RARE
    return far.any(1) | is_common


class Trial:
    """Random operands for every path of a kernel. It leaves torch's generators alone."""

    def __init__(self, variant: Variant, seed: int) -> None:
        kernel = variant.kernel
        self._kernel, self._grids = kernel, _grids(variant)
        random, positive = np.random.default_rng(seed), _under_a_root(kernel)
        self._scalars = random.uniform(0.1, 0.9, (len(kernel.scalars), len(self._grids)))
        is_integer = np.array([kind == "int" for kind in kernel.scalars], bool)
        self._scalars[is_integer] = np.floor(self._scalars[is_integer] * 2**31)
        self._spans: list[list[slice]] = []
        self._buffers: list[Tensor] = []
        for index, operand in enumerate(kernel.operands):
            spans, end = [], 0
            for member, grid in enumerate(self._grids):
                start = (end // _MARGIN + 2) * _MARGIN + (0, 3 * (index == kernel.gradient), 1)[member % 3]
                spans.append(slice(start, end := start + operand.entries(grid)))
            if "int" in operand.dtype:
                codes = random.integers(256, size=end + _MARGIN, dtype=np.uint8)
                if index in positive:
                    codes &= {"int8": 0x7F, "int4": 0x77}.get(operand.dtype, 0xFF)
                buffer = torch.from_numpy(codes if operand.dtype[0] == "u" else codes.view(np.int8))
            else:
                signs = random.choice([1] if index in positive else [-1, 1], end + _MARGIN)
                values = signs * random.uniform(0.25, 1, len(signs))
                # One tensor in three has none, so that its sums are finite on a device that flushes them.
                for span in spans[::3] + spans[2::3] if operand.is_full_size else ():
                    values[span][1::_TINY_EVERY] *= _TINY_GRADIENT if index == kernel.gradient else _DENORMAL
                buffer = torch.from_numpy(values).to(getattr(torch, operand.dtype))
            for span in spans if index in kernel.targets("sum") else ():
                buffer[span] = 0
            self._spans.append(spans)
            self._buffers.append(buffer)

    def results(self, backend: Backend, device: torch.device) -> list[Tensor]:
        """Each operand's buffer after the kernel has run on a copy of it."""
        buffers, arrays = [upload(buffer, device) for buffer in self._buffers], []
        for index, (buffer, spans) in enumerate(zip(buffers, self._spans, strict=True)):
            tensors = [buffer[span] for span in spans]
            for member, grid in enumerate(self._grids):
                if grid.taps > 1 and index in (self._kernel.gradient, self._kernel.weight):
                    tensors[member] = tensors[member].view(-1, grid.taps, grid.channels).mT
            arrays.append(Tensors(tensors, np.array([tensor.data_ptr() for tensor in tensors], np.int64)))
        launch = backend.bind(self._kernel, self._grids, device)
        launch(arrays, list(self._scalars), Active.of(range(len(self._grids))))
        return [buffer.cpu() for buffer in buffers]

    def suspects(self, backend: Backend, device: torch.device) -> Iterator[Tensor]:
        """For each operand. The reference runs on the CPU, so it has none of the device's faults."""
        kernel, eager = self._kernel, EagerBackend(is_exact=True)
        with denormals(flushed=False):
            results = self.results(backend, device), self.results(eager, _CPU)
        with denormals(flushed=True):
            flushing = self.results(eager, _CPU)
        for index, (actual, *references) in enumerate(zip(*results, flushing, strict=True)):
            is_sum, written = index in kernel.targets("sum"), torch.zeros_like(actual, dtype=torch.bool)
            for span in self._spans[index]:
                written[span] = is_sum or index in kernel.targets("store")
            yield suspects(actual, _nearer(actual, *references), written, kernel.operands[index], is_sum)


def check(variant: Variant, backend: Backend, device: torch.device) -> None:
    """Rounding strikes other entries when the values change. A fault strikes the same ones, or many."""
    left: list[Tensor] = []
    for seed in range(_DRAWS):
        found = list(Trial(variant, seed).suspects(backend, device))
        left = list(map(torch.logical_and, left or found, found))
        wrong = [variant.kernel.operands[index].dtype for index, entries in enumerate(left) if entries.any()]
        if not wrong:
            return
    reason = f"on scratch tensors, a kernel differs from the eager back end in its {wrong[0]} values"
    raise BackendUnavailableError(reason)
