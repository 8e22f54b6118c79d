"""DeepSpeed's wrappers step copies or flat slices of the weights, without saying so."""

from typing import Any

from ravine._compat.averaging import is_schedule_free
from ravine._compat.callers import frames_in
from ravine._compat.flat_shards import USE_FSDP2, check_flat
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.planner import Planner

_FLATTENING = {"ZeROOptimizer", "FP16_Optimizer"}


def check(optimizer: Any, planner: Planner, *_: Any) -> None:
    owners = (type(frame.f_locals.get("self")) for frame in frames_in("deepspeed"))
    wrappers = {cls.__name__ for owner in owners for cls in owner.__mro__}
    if not (wrappers & {"DeepSpeedOptimizer", *_FLATTENING} and isinstance(optimizer, Optimizer)):
        return
    if is_schedule_free(optimizer):
        raise ValueError(
            f"DeepSpeed steps a copy of the weights, so eval() would not reach the model. {USE_FSDP2}"
        )
    groups = optimizer._all_groups  # It may show the optimizer one at a time.
    for traits in map(optimizer._rule.traits, groups if wrappers & _FLATTENING else ()):
        check_flat(planner.rule, traits, "DeepSpeed", 'set "gradient_clipping" in its config')
    planner.keeps_plans = 2 * len(groups)
