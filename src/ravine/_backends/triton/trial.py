"""Compares a compiled kernel with the eager back end on scratch tensors, before it meets real ones."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import denormals_kept, upload
from ravine._backends.eager.backend import EagerBackend
from ravine._backends.interface import Active, Backend, BackendUnavailableError, Tensors
from ravine._backends.triton.source import VECTOR, has_rows
from ravine._expressions.kernel import Access, Grid, Kernel

_CPU = torch.device("cpu")
_MARGIN = 32  # entries around each tensor, which must not change
# At some positions, state is denormal and so is the gradient's square. Devices differ most there.
_TINY_EVERY, _TINY_GRADIENT, _DENORMAL = 7, 1e-20, 1e-39
_SUM_TOLERANCE = 1e-4  # of the largest sum, since the order of addition differs


def _grids(kernel: Kernel, widths: Sequence[int], patch: int) -> list[Grid]:
    """For each width, with a patch that is only partly filled: one that is aligned, one that is so but for
    its gradient, and an odd one."""
    if any(kernel.operands[index].access is Access.TENSOR for index in kernel.targets("store")):
        return [Grid(1, 1, 1)] * 3
    unit, grids = max(kernel.block, VECTOR), []
    for width in widths:
        if width == patch:
            shapes = [
                (1, 1, 2 * patch + unit),
                (1, 1, patch // 2 + 3 * kernel.block + 6 * (kernel.block > 1)),
            ]
        else:
            rows, matrices = patch // width, 1 + has_rows(kernel)
            shapes = [
                (matrices, rows + 1, width),
                (1, rows // 2 + 1, max(width - kernel.block, kernel.block)),
            ]
        grids += [Grid(*shape, first=12345, row_stride=shape[2] + unit) for shape in (shapes[0], *shapes)]
    return grids


def _under_a_root(kernel: Kernel) -> set[int]:
    """These operands stay positive: processors differ in the bits of a NaN, and so in its code."""
    needed: set[int] = set()
    for number, step in reversed(list(enumerate(kernel.instructions))):
        if step.op == "sqrt" or number in needed:
            needed.update(step.args)
    return {kernel.instructions[n].value for n in needed if kernel.instructions[n].op == "load"}


class Trial:
    """Random operands for every path of a kernel. It leaves torch's generators alone."""

    def __init__(self, kernel: Kernel, widths: Sequence[int], patch: int) -> None:
        self._kernel, self._grids = kernel, _grids(kernel, widths, patch)
        random, positive = np.random.default_rng(0), _under_a_root(kernel)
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
                top = 128 if operand.dtype == "int8" and index in positive else 256
                dtype = torch.int8 if operand.dtype == "int8" else torch.uint8
                buffer = torch.from_numpy(random.integers(top, size=end + _MARGIN, dtype=np.uint8)).view(
                    dtype
                )
            else:
                signs = random.choice([1] if index in positive else [-1, 1], end + _MARGIN)
                values = signs * random.uniform(0.25, 1, len(signs))
                for span in spans if operand[1:] == (Access.EACH, 1) else ():
                    values[span][1::_TINY_EVERY] *= _TINY_GRADIENT if index == kernel.gradient else _DENORMAL
                buffer = torch.from_numpy(values).to(getattr(torch, operand.dtype))
            for span in spans if index in kernel.targets("sum") else ():
                buffer[span] = 0
            self._spans.append(spans)
            self._buffers.append(buffer)

    def results(self, backend: Backend, device: torch.device) -> list[Tensor]:
        """Each operand's buffer after the kernel has run on a copy of it."""
        buffers, arrays = [upload(buffer, device) for buffer in self._buffers], []
        for buffer, spans in zip(buffers, self._spans, strict=True):
            tensors = [buffer[span] for span in spans]
            arrays.append(Tensors(tensors, np.array([tensor.data_ptr() for tensor in tensors], np.int64)))
        launch = backend.bind(self._kernel, self._grids, device)
        launch(arrays, list(self._scalars), Active.of(range(len(self._grids))))
        return [buffer.cpu() for buffer in buffers]

    def check(self, backend: Backend, device: torch.device) -> None:
        """The reference runs on the CPU, so a kernel that passes also rounds as the CPU does."""
        with denormals_kept():
            pairs = zip(
                self.results(backend, device), self.results(EagerBackend(is_exact=True), _CPU), strict=True
            )
        for index, (actual, expected) in enumerate(pairs):
            allowed = (
                _SUM_TOLERANCE
                * float(expected.nan_to_num(0, 0, 0).abs().max())
                * (index in self._kernel.targets("sum"))
            )
            is_close = torch.isclose(actual.float(), expected.float(), rtol=0, atol=allowed, equal_nan=True)
            if not is_close.all():
                raise BackendUnavailableError(
                    f"on scratch tensors, a kernel differs from the eager back end in "
                    f"{int((~is_close).sum())} of {len(is_close)} {self._kernel.operands[index].dtype} values"
                )
