"""Interprets a kernel. On a CPU, temporaries are used again and again, so that they stay in cache."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import Uploads
from ravine._backends.eager.chunks import Chunk, Cutter, Limits
from ravine._backends.eager.operations import LARGEST_SERIAL_SUM, OPERATIONS, WRITERS, on_device, summed
from ravine._backends.eager.schedule import instructions, operations
from ravine._backends.interface import Active, Array, Launch, Scalar, Tensors
from ravine._backends.rewriting import without_shorts
from ravine._compiler.expr import Kind, is_4_bit, tensor_dtype
from ravine._compiler.kernel import BLOCK_OPERATIONS, Access, Grid, Instruction, Kernel

# A CPU chunk stays in cache from one operation to the next; elsewhere launches cost more than memory.
_CPU_LIMITS = Limits(chunk=1 << 19, packed=LARGEST_SERIAL_SUM)
_DEVICE_LIMITS = Limits(chunk=1 << 22, packed=1 << 18)
_Spares = dict[Kind, list[Tensor]]


class _EagerLaunch:
    def __init__(self, kernel: Kernel, grids: Sequence[Grid], device: torch.device, is_exact: bool) -> None:
        kernel = without_shorts(kernel)
        self._kernel, self._device, self._upload = kernel, device, Uploads(device)
        is_cpu = device.type == "cpu"
        # Sums already differ from other back ends' in their last bits, so there torch's faster root will do.
        has_sums = kernel.targets("sum") or any(each.access is not Access.EACH for each in kernel.operands)
        roots = {"sqrt": torch.sqrt} if has_sums and not is_exact else {}
        self._writers, self._others = WRITERS | roots, OPERATIONS | roots
        self._cutter = Cutter(kernel, grids, _CPU_LIMITS if is_cpu else _DEVICE_LIMITS, self._upload)
        self._dtypes = {"float": getattr(torch, kernel.precision), "int": torch.int32, "bool": torch.bool}
        code = instructions(kernel)
        self._constants = {
            number: torch.from_numpy(self._rounded(step.value, step.kind))
            for number, step in code.items()
            if step.op == "const"
        }
        # Other devices' allocators reuse memory themselves, and not all take a CPU scalar with `out=`.
        self._operations = list(operations(kernel, code, reuses_memory=is_cpu))
        self._scalars = [(n, step) for n, step in code.items() if step.op == "scalar"]

    def _rounded(self, numbers: object, kind: Kind) -> np.ndarray:
        return np.array(numbers).astype(np.int32 if kind == "int" else self._kernel.precision)

    def _scalar(self, step: Instruction, value: Scalar, chunk: Chunk, first: int) -> Tensor:
        """One number for the whole chunk is a 0-dim CPU tensor, which every device takes without a copy."""
        name = step.value, chunk.members[0]
        if isinstance(value, Tensor):
            if value.ndim:
                value = value[self._upload(name, np.array(chunk.members) - first)].view(-1, 1, 1, 1, 1)
            return value.to(self._dtypes[step.kind])
        if isinstance(value, np.ndarray) and value.ndim:
            value = value[np.array(chunk.members) - first]
            if (value != value[0]).any():
                return self._upload(name, self._rounded(value, step.kind)).view(-1, 1, 1, 1, 1)
            value = value[0]
        return torch.from_numpy(self._rounded(value, step.kind))

    @torch.no_grad()
    def __call__(self, arrays: Sequence[Array], scalars: Sequence[Scalar], active: Active) -> None:
        spares: _Spares = defaultdict(list)
        shape, members, known = None, None, {}
        for chunk in self._cutter.chunks(active.indices):
            if chunk.shape != shape:
                shape = chunk.shape
                spares.clear()
            if chunk.members != members:
                members = chunk.members
                known = {n: self._scalar(s, scalars[s.value], chunk, active.first) for n, s in self._scalars}
            self._run(chunk, arrays, self._constants | known, spares)

    def _run(self, chunk: Chunk, arrays: Sequence[Array], values: dict[int, Tensor], spares: _Spares) -> None:
        for number, step, spent, freed, fills_a_chunk, replaces, copies in self._operations:
            args = [values[arg] for arg in step.args]
            if step.op in BLOCK_OPERATIONS:
                args = [chunk.without_padding(args[0].expand(chunk.shape))]
            for arg, kind in freed:
                spares[kind].append(values[arg])
            if replaces is not None and step.op == "store":
                if not chunk.reads_views(arrays[step.value]):
                    self._put(step, arrays[step.value], chunk, args[0])
            elif replaces is not None:
                values[number] = self._writers[step.op](*args, out=values[replaces])
            elif fills_a_chunk and spares[step.kind]:
                values[number] = self._writers[step.op](*args, out=spares[step.kind].pop())
            elif step.op in OPERATIONS:
                values[number] = self._others[step.op](*args).to(self._dtypes[step.kind])
            elif step.op == "position":
                values[number] = chunk.positions()
            elif step.op == "block_start":
                values[number] = chunk.positions(self._kernel.block)
            elif step.op == "index_in_block":
                values[number] = torch.arange(chunk.shape[-1], dtype=torch.int32, device=self._device)
            elif step.op == "load":
                values[number] = self._load(step, arrays[step.value], chunk, copies)
            elif len(args) > 1:
                planes = [on_device(arg, self._device).expand(chunk.shape) for arg in args]
                self._put(step, arrays[step.value], chunk, torch.stack(planes, -1).flatten(-2))
            else:
                self._put(step, arrays[step.value], chunk, on_device(args[0], self._device))
            for arg in spent:
                del values[arg]

    def _load(self, step: Instruction, array: Array, chunk: Chunk, copies: bool) -> Tensor:
        operand = self._kernel.operands[step.value]
        value = chunk.read(array, operand)
        if is_4_bit(operand.dtype):
            value = torch.stack([value << 4 >> 4, value >> 4], -1).flatten(-2)[..., : chunk.shape[-1]]
        elif operand.planes > 1:
            value, copies = value[..., step.plane :: operand.planes], True
        dtype = self._dtypes[step.kind]
        return value.to(dtype, copy=copies) if copies or value.dtype is not dtype else value

    def _put(self, step: Instruction, array: Array, chunk: Chunk, value: Tensor) -> None:
        operand = self._kernel.operands[step.value]
        if step.op == "sum":
            terms = chunk.without_padding(value.expand(chunk.shape))
            value = chunk.read(array, operand) + summed(terms, operand.access)
        elif is_4_bit(operand.dtype):
            value = value.expand(chunk.shape)
            value = torch.nn.functional.pad(value, (0, 1)) if chunk.shape[-1] % 2 else value
            value = value[..., ::2] & 15 | value[..., 1::2] << 4
        chunk.write(array, operand, value)


@functools.cache
def _try_out(kernel: Kernel, device: torch.device) -> None:
    """A device that lacks an operation says so here, on scratch tensors, and not in the middle of a step."""
    grid, arrays = Grid(1, 1, kernel.block), []
    for operand in kernel.operands:
        dtype = getattr(torch, tensor_dtype(operand.dtype))
        tensor = torch.ones(operand.entries(grid), dtype=dtype, device=device)
        arrays.append(Tensors([tensor], np.zeros(1, np.int64)))
    launch = _EagerLaunch(kernel, [grid], device, is_exact=True)
    launch(arrays, [1.0] * len(kernel.scalars), Active.of([0]))


class EagerBackend:
    name = "eager"

    def __init__(self, is_exact: bool = False) -> None:
        self._is_exact = is_exact

    def bind(self, kernel: Kernel, grids: Sequence[Grid], device: torch.device) -> Launch:
        if device.type != "cpu":
            _try_out(kernel, device)
        return _EagerLaunch(kernel, grids, device, self._is_exact)


EAGER = EagerBackend()
