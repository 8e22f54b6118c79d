"""Values that a rule keeps in its groups and moves on at each step, such as Prodigy's `d`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import Uploads
from ravine._engine.host import HostProgram, Leaves, leaves_of
from ravine._engine.trace import Options, Traits
from ravine._expressions.expr import Expr, host

# Takes a group's options and a function that gives the total of a report; gives the new values.
Advance = Callable[[Options, Callable[[str], Expr]], Mapping[str, Expr]]
_CPU, _ZERO = torch.device("cpu"), np.float64(0)


@functools.cache
def _program(advance: Advance, traits: Traits) -> tuple[list[str], HostProgram]:
    results = advance(Options(traits), lambda name: host("total", name, None))
    return list(results), HostProgram(list(results.values()))


def advanced(advance: Advance, traits: Traits, options: Leaves, totals: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, or tensors where they depend on one. A report that nothing made has the total zero."""
    names, program = _program(advance, traits)
    known = {**options, **leaves_of("total", totals)}
    leaves = {key: known.get(key, _ZERO) for key in program.leaves}
    devices = (leaf.device for leaf in leaves.values() if isinstance(leaf, Tensor) and not leaf.is_cpu)
    return dict(zip(names, program(leaves, Uploads(next(devices, _CPU))), strict=True))
