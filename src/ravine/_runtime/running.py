"""Values that a rule keeps in its groups and moves on at each step, such as Prodigy's `d`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import Uploads
from ravine._compiler.expr import Expr, host
from ravine._compiler.trace import Options, Traits
from ravine._runtime.host import HostProgram, Leaves, leaves_of

# Takes a group's options and a function that gives the total of a report; gives the new values.
Advance = Callable[[Options, Callable[..., Expr]], Mapping[str, Expr]]
_CPU, _ZERO = torch.device("cpu"), np.float64(0)


@functools.cache
def program_of(advance: Advance, traits: Traits) -> tuple[list[str], HostProgram]:
    results = advance(Options(traits), lambda name, of_group=False: host("total", (name, of_group), None))
    return list(results), HostProgram(list(results.values()))


def advanced(
    advance: Advance, traits: Traits, options: Leaves, totals: Mapping[Any, Any], group: int
) -> dict[str, Any]:
    """Numbers, or tensors where they depend on one. A report that nothing made has the total zero."""
    names, program = program_of(advance, traits)
    wanted = (key[1] for key in program.leaves if key[0] == "total")
    sums = {key: totals.get((key[0], group) if key[1] else key[0], 0.0) for key in wanted}
    known = {**options, **leaves_of("total", sums)}
    leaves = {key: known.get(key, _ZERO) for key in program.leaves}
    devices = (leaf.device for leaf in leaves.values() if isinstance(leaf, Tensor) and not leaf.is_cpu)
    return dict(zip(names, program(leaves, Uploads(next(devices, _CPU))), strict=True))
