"""Parameters that share a program and a device, and so a launch for each stage.

A stale pointer corrupts memory, so every step compares each tensor with the one that was last checked
in its place. No gradient or state is held between steps, since its owner may want the memory back.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from operator import attrgetter, is_not, itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ravine._backends import select
from ravine._backends.devices import Uploads
from ravine._backends.fingerprints.choice import reader
from ravine._backends.interface import Active, Array, Integers, Launch, RowLaunch, Rows, Slab, Tensors
from ravine._compiler.expr import Space, Stored
from ravine._compiler.functions import AXES
from ravine._compiler.kernel import Grid
from ravine._compiler.noise import shape_key
from ravine._compiler.program import Stage
from ravine._compiler.roles import is_relative
from ravine._compiler.trace import GRAD, WEIGHT
from ravine._compiler.uses import second_moment
from ravine._distributed import sharding
from ravine._runtime import sparse
from ravine._runtime.checks import check_alike
from ravine._runtime.counts import Counts, DeviceCounts, HostCounts
from ravine._runtime.host import picker
from ravine._runtime.layout import Layout, torch_dtype
from ravine._runtime.plain import as_real
from ravine._runtime.quantized import QuantizedTensor
from ravine._runtime.saved_form import StateDict
from ravine._runtime.store import Store

_NO_GRID = Grid(0, 0, 0)
_codes_and_scales, _relative_to = attrgetter("parts"), attrgetter("relative_to")
_UNCHECKED = np.int64(-1)  # in place of a digest


class Member(NamedTuple):
    param: Tensor
    place: int  # in the optimizer's list of parameters
    number: int  # the same, unless a wrapper has dealt the parameters out to the ranks
    group: int
    layout: Layout
    sparse: str | None  # how its group takes sparse gradients: "lazy", "same", or as dense ones


class Gathered(NamedTuple):
    """The active members' tensors, for the length of one step."""

    bucket: "Bucket"
    active: Active
    params: Sequence[Tensor]
    states: list[StateDict]
    steps: list[Any]
    columns: list[list[Any]]  # gradients, weights, and each array of state; of a shard, this rank's part
    staged: list[tuple[Tensor, Tensor]]  # weights that are not plain memory, each with its plain copy
    rows: dict[int, Rows]  # sparse gradients, by place. The first column has their markers.


class Bucket:
    def __init__(self, members: Sequence[Member], capturable: bool) -> None:
        first = members[0].layout
        self.members, self._backend = members, first.backend
        self.program, self.device = first.program, first.device
        self.split = first.sharding.split if first.sharding else None
        self.upload = Uploads(self.device)
        self.counts: Counts = DeviceCounts(len(members), self.upload) if capturable else HostCounts()
        self.everyone = Active.of(range(len(members)))
        self.pick = picker([member.place for member in members])
        self.parameter_keys = np.array([shape_key(member.layout.shape) for member in members], np.uint32)
        self.shapes_digest = hash(tuple(member.layout.shape for member in members))
        self.group_of = np.array([member.group for member in members])
        starts = np.searchsorted(self.group_of, np.arange(members[-1].group + 2)).tolist()
        self.members_by_group = {m.group: slice(*starts[m.group : m.group + 2]) for m in members}
        self.sizes = {axis: np.array([m.layout.global_size(axis) for m in members], float) for axis in AXES}
        self.scratch = {a.name: self.slab(a) for a in self.program.scratch if a.space is not Space.ELEMENTS}
        self.backends: set[str] = set()
        self.copies_state = self._cannot_index = False
        self.launches: dict[Stage, list[Launch]] = {}
        self.row_launches: dict[tuple[int, int], dict[Stage, RowLaunch]] = {}  # by member and sparse dims
        self._capturable, self._takes_rows = capturable, any(member.sparse for member in members)

        self._params = [member.param for member in members]
        states, arrays = self.program.states, self.program.arrays
        # Each entry of a state: its key, whether it is quantized, and whether it is a DTensor.
        self._entries = [
            (name, name in self.program.quantized, bool(self.split and first.dims(array)))
            for array in arrays
            if not array.name.endswith("_scales") and (name := array.name.removesuffix("_codes"))
        ]
        self._relatives = [name for name, state in states.items() if is_relative(state.format)]
        self._squares = second_moment(states) or ""
        orders = {index: m.layout.order for index, m in enumerate(members) if m.layout.order}
        self._orders = {GRAD: orders, WEIGHT: orders}
        self._orders |= {a.name: orders if a.space is Space.ELEMENTS else {} for a in arrays}
        # The fingerprints of the tensors that were last checked, by column and member.
        self._read = reader()
        half = _UNCHECKED.nbytes * len(self._orders) * len(members)
        self._checked_bytes = bytearray(_UNCHECKED.tobytes()) * (2 * len(self._orders) * len(members))
        self._checked: Integers = np.ndarray(
            (2, len(self._orders), len(members)), np.int64, self._checked_bytes
        )
        self._gradient_addresses = slice(half, half + _UNCHECKED.nbytes * len(members))
        self._pointers: list[Integers | None] = [None] * len(self._orders)

    def slab(self, array: Stored) -> Slab:
        sizes = [member.layout.grid(array.space).size for member in self.members]
        return Slab(sizes, torch_dtype(array), self.device)

    def compile(self) -> None:
        """Left until some member has a gradient."""
        launches: dict[Stage, list[Launch]] = {stage: [] for stage in self.program.stages}
        layouts = [member.layout for member in self.members]
        for stage, is_fusable in itertools.product(launches, sorted({each.is_fusable for each in layouts})):
            grids = [
                each.grid(stage.space) if each.is_fusable is is_fusable else _NO_GRID for each in layouts
            ]
            name, launch = select.bind(
                self._backend if is_fusable else "eager", stage.kernel, grids, self.device
            )
            self.backends.add(name)
            self._cannot_index |= is_fusable and name != "llvm"
            launches[stage].append(launch)
        self.launches = launches
        self.copies_state = layouts[0].is_offloaded and self.backends != {"triton"}

    def compile_rows(self, index: int, dims: int) -> None:
        layout = self.members[index].layout
        if self._capturable or not sparse.has_rows(layout, dims):
            raise ValueError(
                f"Parameter {self.members[index].number} has a sparse gradient, but this rule cannot step "
                "single rows of a shard, of a matrix that it takes whole or in a CUDA graph, nor single "
                "elements of quantized state. Use plain steps and fp32 state, or use AdamW."
            )
        count, backend = math.prod(layout.shape[:dims]), self._backend if layout.is_fusable else "eager"
        is_contiguous = layout.is_fusable and not layout.order and layout.grid(Space.ELEMENTS).taps == 1
        in_place = is_contiguous and not self._cannot_index
        self.row_launches[index, dims] = {
            stage: select.bind_rows(
                backend, stage.kernel, Grid(1, count, size // count, 0, size // count), self.device, in_place
            )
            for stage in self.program.stages
            if stage.space in (Space.ELEMENTS, Space.ROWS) and (size := layout.grid(stage.space).size)
        }

    def _take_rows(self, gathered: Gathered) -> None:
        """The rows' number varies, so they are checked on every step, and not by a fingerprint."""
        for place, grad in enumerate(grads := gathered.columns[0]):
            member, weight = self.members[gathered.active.indices[place]], gathered.columns[1][place]
            if not (grad.is_sparse and member.sparse):
                continue
            if member.sparse == "lazy" or (
                not self._capturable
                and sparse.has_rows(member.layout, grad.sparse_dim())
                and (gathered.steps[place] or not self.program.arrays)  # A state may start at other than 0.
            ):
                check_alike(weight, grad, member.number)
                gathered.rows[place] = sparse.rows_of(grad, member.number)
                grads[place] = sparse.marker(grad.dtype, grad.ndim, grad.sparse_dim())

    def _state_columns(self, states: Sequence[StateDict]) -> list[list[Any]]:
        columns: list[list[Any]] = []
        entries, parts = {}, {}
        for name, is_quantized, is_sharded in self._entries:
            entries[name] = column = _parts(_entries(states, name)) if is_sharded else _entries(states, name)
            if is_quantized:
                parts[name] = _attributes(_codes_and_scales, column)
            columns += map(list, zip(*parts[name], strict=True)) if is_quantized else [column]
        for name in self._relatives:  # Codes that refer to another second moment count as missing.
            if any(
                stale := list(map(is_not, _attributes(_relative_to, entries[name]), parts[self._squares]))
            ):
                codes = columns[list(self._orders).index(f"{name}_codes") - 2]
                codes[:] = [None if is_stale else each for each, is_stale in zip(codes, stale, strict=True)]
        return columns

    def gather(self, active: Active, grads: Sequence[Any], states: Sequence[StateDict]) -> Gathered:
        """What is missing comes as None, for `changed` to find."""
        params = self._params if active is self.everyone else picker(active.indices)(self._params)
        columns = [list(grads), _parts(params) if self.split else list(params), *self._state_columns(states)]
        gathered = Gathered(self, active, params, list(states), _entries(states, "step"), columns, [], {})
        if self._takes_rows:
            self._take_rows(gathered)
        return gathered

    def changed(self, gathered: Gathered, store: Store) -> list[int]:
        """The places, among the active members, of those that need to be checked in full."""
        active = gathered.active
        unfit = self.counts.unfit(gathered.steps, active)
        if self.program.has_matrix_state:  # which has no column
            for place, (param, *_, layout, _) in enumerate(map(self.members.__getitem__, active.indices)):
                if place not in unfit and not store.is_ready(param, layout.matrix_states.values()):
                    unfit.append(place)
        found = self._read(list(itertools.chain(*gathered.columns)))
        if active is self.everyone:  # As below, but with cold caches each NumPy call would take 10 to 20 µs.
            raw, known, grads = found.tobytes(), self._checked_bytes, self._gradient_addresses
            if raw[grads] != known[grads]:
                known[grads], self._pointers[0] = raw[grads], None
            if raw == known:
                return unfit
        found = found.reshape(2, len(self._orders), -1)
        stepping = slice(active.first, active.end) if active.mask is None else list(active.indices)
        checked = self._checked[:, :, stepping]
        if found.tobytes() == checked.tobytes():
            return unfit
        changes = found != checked
        # Gradients may lie somewhere new on each step, so their addresses are just noted.
        self._checked[1, 0, stepping], changes[1, 0], self._pointers[0] = found[1, 0], False, None
        return sorted({*changes.any((0, 1)).nonzero()[0].tolist(), *unfit}) if changes.any() else unfit

    def forget(self, index: int) -> None:
        self._checked[0, :, index] = _UNCHECKED

    def accept(self, gathered: Gathered, place: int, grad: Tensor, weight: Tensor, state: StateDict) -> None:
        """Takes note of a member's tensors, once they have been checked in full."""
        index = gathered.active.indices[place]
        state["step"] = gathered.steps[place] = self.counts.adopt(index, state["step"])
        if self.members[index].layout.is_staged:
            gathered.staged.append((sharding.local(gathered.params[place]), weight))
        kept = (column[0] for column in self._state_columns([state]))
        tensors = list(map(as_real, (grad, weight, *kept)))
        gathered.states[place] = state
        for column, tensor in zip(gathered.columns, tensors, strict=True):
            column[place] = tensor
        addresses = [tensor.data_ptr() for tensor in tensors]  # This also ends any copy-on-write.
        found = self._read(tensors)
        self._checked[:, :, index] = np.where(
            found[0], found, np.array([[_UNCHECKED] * len(tensors), addresses])
        )
        self._pointers = [None] * len(self._pointers)

    def operands_by_rows(self, gathered: Gathered, place: int, stage: Stage) -> list[Tensor]:
        tensors = {name: column[place] for name, column in zip(self._orders, gathered.columns, strict=True)}
        tensors |= {
            name: slab.select([gathered.active.indices[place]])[0] for name, slab in self.scratch.items()
        }
        return [gathered.rows[place].values if a.name == GRAD else tensors[a.name] for a in stage.arrays]

    def arrays(self, gathered: Gathered) -> dict[str, Array]:
        arrays: dict[str, Array] = dict(self.scratch)
        for number, (name, orders) in enumerate(self._orders.items()):
            if (pointers := self._pointers[number]) is None:
                pointers = self._pointers[number] = self._checked[1, number].copy()
            arrays[name] = Tensors(gathered.columns[number], pointers, gathered.active.indices, orders)
        return arrays


def _entries(states: Sequence[StateDict], name: str) -> list[Any]:
    try:
        return list(map(itemgetter(name), states))
    except KeyError:
        return [state.get(name) for state in states]


def _attributes(read: Callable[[Any], Any], tensors: Sequence[Any]) -> list[Any]:
    try:
        return list(map(read, tensors))
    except AttributeError:
        return [read(tensor) if isinstance(tensor, QuantizedTensor) else (None, None) for tensor in tensors]


def _parts(tensors: Sequence[Any]) -> list[Any]:
    try:
        return list(map(sharding.part_of, tensors))
    except AttributeError:
        return [sharding.part_of(tensor) if sharding.is_sharded(tensor) else None for tensor in tensors]
