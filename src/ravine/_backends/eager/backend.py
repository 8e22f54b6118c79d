"""Interprets a kernel. On a CPU, temporaries are used again and again, so that they stay in cache."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine._backends.eager.chunks import Chunk, chunks, read, write
from ravine._backends.eager.operations import OPERATIONS, VIEWS, WRITERS, summed
from ravine._backends.interface import Array, Launch, Scalars
from ravine._expressions.expr import Kind
from ravine._expressions.kernel import Access, Grid, Instruction, Kernel

# A CPU chunk stays in cache from one operation to the next; elsewhere launches cost more than memory.
_CPU_CHUNK = 1 << 19
_DEVICE_CHUNK = 1 << 22


class _Step(NamedTuple):
    number: int
    instruction: Instruction
    spent: list[int]  # the arguments that nothing needs afterwards
    freed: list[tuple[int, Kind]]  # those of them whose memory can take another result
    fills_a_chunk: bool  # and can write that anywhere
    replaces: int | None  # a load that nothing needs afterwards, and over which the result is to be stored


def _steps(kernel: Kernel, reuses_memory: bool) -> Iterator[_Step]:
    code = kernel.instructions
    last_use = {arg: number for number, step in enumerate(code) for arg in step.args}
    viewed = {step.args[0] for step in code if step.op in VIEWS}
    loads = {step.value: number for number, step in enumerate(code) if step.op == "load"}
    stored = [step.args[0] for step in code if step.op == "store"]
    replaced = {
        step.args[0]: loads[step.value]
        for step in code
        if step.op == "store"
        and kernel.operands[step.value] == (kernel.precision, Access.EACH, 1)
        and step.value in loads
        and loads[step.value] not in (*viewed, *stored)
        and last_use[loads[step.value]] <= step.args[0]
        and loads[step.value] < step.args[0]
    }
    full: set[int] = set()
    for number, step in enumerate(code):
        is_source = step.op == "position" or (
            step.op == "load" and kernel.operands[step.value][1:] == (Access.EACH, 1)
        )
        if is_source or (step.op != "block_max" and full.intersection(step.args)):
            full.add(number)
    writers = {number for number in full if reuses_memory and code[number].op in WRITERS}
    for number, step in enumerate(code):
        if step.op not in ("const", "scalar"):
            spent = [
                arg for arg in set(step.args) if last_use[arg] == number and arg not in replaced.values()
            ]
            freed = [(arg, code[arg].kind) for arg in spent if arg in writers - viewed - replaced.keys()]
            yield _Step(number, step, spent, freed, number in writers, replaced.get(number))


class _EagerLaunch:
    def __init__(self, kernel: Kernel, grids: Mapping[int, Grid], device: torch.device) -> None:
        self._kernel, self._grids, self._device = kernel, grids, device
        self._dtypes = {"float": getattr(torch, kernel.precision), "int": torch.int32, "bool": torch.bool}
        # Constants and scalars are 0-dim CPU tensors, which every device takes without a copy.
        self._constants = {
            number: torch.tensor(step.value, dtype=self._dtypes[step.kind], device="cpu")
            for number, step in enumerate(kernel.instructions)
            if step.op == "const"
        }
        # Other devices' allocators reuse memory themselves, and not all take a CPU scalar with `out=`.
        self._steps = list(_steps(kernel, reuses_memory=device.type == "cpu"))
        self._scalars = [(n, step) for n, step in enumerate(kernel.instructions) if step.op == "scalar"]

    def __call__(self, arrays: Sequence[Array], scalars: Scalars) -> None:
        limit = _CPU_CHUNK if self._device.type == "cpu" else _DEVICE_CHUNK
        columns = {
            number: torch.from_numpy(
                scalars[step.value].astype(np.int64 if step.kind == "int" else np.float64)
            ).to(self._dtypes[step.kind])
            for number, step in self._scalars
        }
        spares: dict[Kind, list[Tensor]] = defaultdict(list)
        shape, block = None, self._kernel.block
        for member, grid in self._grids.items():
            known = self._constants | {number: column[member] for number, column in columns.items()}
            tensors = [array.tensor(member) for array in arrays]
            for chunk in chunks(grid, block, limit):
                if chunk.shape != shape:
                    shape = chunk.shape
                    spares.clear()
                self._run(chunk, tensors, dict(known), spares)

    def _run(
        self,
        chunk: Chunk,
        tensors: Sequence[Tensor],
        values: dict[int, Tensor],
        spares: dict[Kind, list[Tensor]],
    ) -> None:
        for number, step, spent, freed, fills_a_chunk, replaces in self._steps:
            args = [values[arg] for arg in step.args]
            for arg, kind in freed:
                spares[kind].append(values[arg])
            if fills_a_chunk and replaces is not None:
                values[number] = WRITERS[step.op](*args, out=values[replaces])
            elif fills_a_chunk and spares[step.kind]:
                values[number] = WRITERS[step.op](*args, out=spares[step.kind].pop())
            elif step.op in OPERATIONS:
                values[number] = OPERATIONS[step.op](*args).to(self._dtypes[step.kind])
            elif step.op == "position":
                values[number] = chunk.positions(self._device)
            elif step.op == "load":
                values[number] = self._load(step, tensors[step.value], chunk)
            else:
                self._put(step, tensors[step.value], chunk, *args)
            for arg in spent:
                del values[arg]

    def _load(self, step: Instruction, tensor: Tensor, chunk: Chunk) -> Tensor:
        operand = self._kernel.operands[step.value]
        value = read(tensor, *chunk.window(operand))
        if operand.dtype == "uint4":
            value = torch.stack([value & 15, value >> 4], -1).flatten(-2)
        return value.to(self._dtypes[step.kind])

    def _put(self, step: Instruction, tensor: Tensor, chunk: Chunk, value: Tensor) -> None:
        operand = self._kernel.operands[step.value]
        if step.op == "sum":
            read(tensor, *chunk.window(operand)).add_(summed(value.expand(chunk.shape), operand.access))
            return
        if operand.dtype == "uint4":
            value = value[..., ::2] | value[..., 1::2] << 4
        write(tensor, *chunk.window(operand), value)


class EagerBackend:
    name = "eager"

    def bind(self, kernel: Kernel, grids: Mapping[int, Grid], device: torch.device) -> Launch:
        return _EagerLaunch(kernel, grids, device)


EAGER = EagerBackend()
