"""FullyShardedDataParallel hands an optimizer flat slices."""

import itertools
from typing import Any

from ravine._compat.flat_shards import check_flat
from ravine._optimizer.planner import Planner
from ravine._runtime.plan import Batch
from ravine._torch import is_flattened

_CLIPPING = "call the FSDP module's clip_grad_norm_()"


def check(optimizer: Any, planner: Planner, batch: Batch, members: Any) -> None:
    """Also for parameters without gradients: a rank has none for what it does not hold."""
    params = iter(batch.params)
    for count, traits in zip(batch.counts, batch.traits, strict=True):
        if any(map(is_flattened, list(itertools.islice(params, count)))):
            check_flat(planner.rule, traits, "FullyShardedDataParallel (FSDP1)", _CLIPPING)
