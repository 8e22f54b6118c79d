"""Splits a traced rule into stages, at its sums.

Nothing of the weight's size passes from one stage to the next (but through `Trace.transform`): each
stage recomputes the unrounded values it needs, or reads them back where storing did not round them.
So the update applied is the one that was measured.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from ravine._compiler.expr import Expr, Space, Stored, reached
from ravine._compiler.floats import Float
from ravine._compiler.kernel import Kernel
from ravine._compiler.linear import Output, linearise
from ravine._compiler.roles import precision
from ravine._compiler.trace import WEIGHT, Transform, Variant, trace
from ravine._compiler.unrolling import Unrolling
from ravine._compiler.uses import State

# The passes over the elements that come before a stage, and its depth among the small stages that
# follow them. The next pass has infinite depth.
Level = tuple[int, float]
_START: Level = (0, 0)
_NEVER: Level = (2**31, 0)


@dataclass(frozen=True, eq=False)
class Stage:
    level: Level
    space: Space
    kernel: Kernel
    arrays: tuple[Stored, ...]
    scalars: tuple[Expr, ...]
    sums: tuple[Stored, ...]
    pooled: tuple[Stored, ...]  # those sums that also run over all other tensors
    transforms: tuple[tuple[Stored, Transform], ...]


@dataclass(frozen=True, eq=False)
class Program:
    stages: tuple[Stage, ...]
    states: dict[str, State]
    arrays: tuple[Stored, ...]  # kept in the optimizer's state
    scratch: tuple[Stored, ...]
    reports: dict[str, Stored]
    history_length: int
    depends_on_order: bool
    is_factored: bool  # It has values for each row or column,
    is_flattened: bool  # and takes all dimensions after the first as columns.
    unrolled: tuple[int, ...]

    @functools.cached_property
    def quantized(self) -> list[str]:
        return [name for name, state in self.states.items() if not isinstance(state.format, Float)]

    @functools.cached_property
    def transforms(self) -> list[Transform]:
        return [transform for stage in self.stages for _, transform in stage.transforms]

    @functools.cached_property
    def has_matrix_state(self) -> bool:
        return any(transform.state for transform in self.transforms)

    @property
    def has_transforms(self) -> bool:
        return self.first_transform != _NEVER

    @functools.cached_property
    def first_transform(self) -> Level:
        return next((stage.level for stage in self.stages if stage.transforms), _NEVER)

    @functools.cached_property
    def first_to_need_reports(self) -> Level:
        """The groups' next values come from the reports of all tensors."""
        needing = (stage for stage in self.stages if any(map(_is_next, _walk(stage.scalars, Space.HOST))))
        return next((stage.level for stage in needing), _NEVER)


def _is_next(node: Expr) -> bool:
    return node.op == "host" and node.value[0] == "next"


def _is_computed_in(node: Expr, space: Space) -> bool:
    """Whether a stage over `space` works the node out itself, rather than being handed it."""
    if node.op in ("sum", "call") or node.space is Space.HOST:
        return False
    is_uniform = node.space is Space.TENSOR or (node.space is Space.MATRICES and space is not Space.ELEMENTS)
    return node.space is space or is_uniform


def _walk(roots: Iterable[Expr], space: Space, given: Container[Expr] = ()) -> Iterator[Expr]:
    """The nodes that a stage works out or is handed, and all that its host values are made of."""
    nodes = reached(roots, lambda n: n not in given and (n.space is Space.HOST or _is_computed_in(n, space)))
    return (node for node in nodes if node not in given)


def _earliest(space: Space, ready: Level) -> Level:
    return (ready[0], math.inf) if space is Space.ELEMENTS else ready


def _after(level: Level) -> Level:
    return (level[0] + 1, 0) if level[1] == math.inf else (level[0], level[1] + 1)


class _Schedule:
    def __init__(self, stores: dict[str, dict[Stored, Expr]], reports: dict[str, Expr], dtype: str) -> None:
        self._stores, self._reports, self._dtype = stores, reports, dtype
        self.outputs: dict[tuple[Level, Space], list[Output]] = defaultdict(list)
        self.carried: dict[Expr, tuple[Stored, Level]] = {}
        # New state that was stored without rounding, so that later passes can load it.
        self._read_back: dict[Expr, tuple[Stored, Level]] = {}

        writes = {name: [Output("store", *pair) for pair in pairs.items()] for name, pairs in stores.items()}
        values = [output for outputs in writes.values() for output in outputs]
        ready = max((self._ready([out.value], out.target.space) for out in values), default=_START)
        update = _earliest(Space.ELEMENTS, ready)
        for report in reports.values():  # What no stage waits for rides along with the update.
            self._carry(report, not_before=update)
        levels = {name: self._store_level(name, update) for name in stores}
        for name, outputs in writes.items():
            self.outputs[levels[name], outputs[0].target.space] += outputs

    def _ready(self, roots: Iterable[Expr], space: Space) -> Level:
        levels = [_START]
        for node in _walk(roots, space):
            if _is_next(node):
                levels += map(self._carry, self._reports.values())
            elif node.space is not Space.HOST and not _is_computed_in(node, space):
                levels.append(self._carry(node))
        return max(levels)

    def _carry(self, node: Expr, not_before: Level = _START) -> Level:
        """Has some stage leave the node in a scratch array, and says from when it is there."""
        if node not in self.carried:
            value = node.args[0] if node.op in ("sum", "call") else node
            level = _earliest(value.space, max(self._ready([value], value.space), not_before))
            dtype = "bfloat16" if node.op == "call" and not node.value.state else self._dtype
            target = Stored(f"scratch {len(self.carried)}", dtype, node.space)
            output = Output("sum" if node.op == "sum" else "store", target, value)
            self.outputs[level, value.space].append(output)
            self.carried[node] = target, _after(level)
        return self.carried[node][1]

    def _store_level(self, name: str, update: Level) -> Level:
        """State is written by the first pass after which none needs its old value, which saves reads."""
        arrays = self._stores[name]
        first, value = next(iter(arrays.items()))
        if first.space is not Space.ELEMENTS:
            return _after(update)
        is_exact = len(arrays) == 1 and first.dtype == self._dtype
        read_back = {value} if is_exact else set()

        def reads_old(roots: Iterable[Expr], given: Container[Expr] = ()) -> bool:
            return any(n.op == "load" and n.value in arrays for n in _walk(roots, Space.ELEMENTS, given))

        passes = {level: [out.value for out in outs] for (level, _), outs in self.outputs.items()}
        stores = [v for other, pairs in self._stores.items() if other != name for v in pairs.values()]
        ready = self._ready(arrays.values(), Space.ELEMENTS)
        for level in sorted(passes) if name != WEIGHT else ():
            later = stores + [root for after, roots in passes.items() if after > level for root in roots]
            if ready <= level < update and reads_old(passes[level]) and not reads_old(later, read_back):
                self._read_back |= dict.fromkeys(read_back, (first, level))
                return level
        return update

    def stages(self) -> Iterator[Stage]:
        nodes = {target: node for node, (target, _) in self.carried.items()}
        # Larger spaces first: they may read a statistic that a smaller one overwrites.
        for level, space in sorted(self.outputs, key=lambda key: (key[0], -key[1].value)):
            outputs = self.outputs[level, space]
            made = {out.target: nodes[out.target] for out in outputs if out.target in nodes}
            ready = {node: target for node, (target, since) in self.carried.items() if since <= level}
            given = {node: target for node, target in ready.items() if not _is_computed_in(node, space)}
            given |= {node: array for node, (array, stored) in self._read_back.items() if stored < level}
            kernel, arrays, scalars = linearise(outputs, space, self._dtype, given)
            sums = tuple(target for target, node in made.items() if node.op == "sum")
            pooled = tuple(target for target in sums if made[target].value)
            transforms = tuple((target, node.value) for target, node in made.items() if node.op == "call")
            yield Stage(level, space, kernel, arrays, scalars, sums, pooled, transforms)


@functools.cache
def program_for(variant: Variant) -> Program:
    step = trace(variant)
    if variant.ndim != 2 and variant.ndim not in step.told_from_matrices:  # so as to share their launches
        return program_for(variant._replace(ndim=2))
    stores, reports = step.stores(), step.reports
    if variant.unrolled:
        unrolling = Unrolling(variant.unrolled)
        stores = {name: unrolling.stores(arrays) for name, arrays in stores.items()}
        reports = {name: unrolling.plane(report) for name, report in reports.items()}
    schedule = _Schedule(stores, reports, precision(variant.weight_dtype))
    scratch = tuple(target for target, _ in schedule.carried.values())
    has_rows = any(array.space in (Space.ROWS, Space.COLUMNS) for array in step.arrays + scratch)
    return Program(
        stages=tuple(schedule.stages()),
        states=step.states,
        arrays=step.arrays,
        scratch=scratch,
        reports={name: schedule.carried[report][0] for name, report in reports.items()},
        history_length=step.history_length,
        depends_on_order=step.depends_on_order,
        is_factored=has_rows or bool(variant.unrolled),
        is_flattened=step.is_flattened,
        unrolled=variant.unrolled,
    )
