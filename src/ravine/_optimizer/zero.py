"""Being built by ZeroRedundancyOptimizer."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ravine._engine.agreement import Agreement
from ravine._engine.wrappers import Zero
from ravine._optimizer.checkpoint import RULE_KEY
from ravine._optimizer.described import DescribedOptimizer


@contextlib.contextmanager
def own_groups(optimizer: DescribedOptimizer, params: Any) -> Iterator[Any]:
    """Gives the groups to add. If one rank's share of the parameters is refused, all ranks raise."""
    if not (zero := Zero.constructing()):
        yield params
        return
    if hasattr(optimizer, "eval"):
        zero.refuse("eval() would average only those. Use FSDP2, or plain DDP.")
    name = optimizer._name

    def check_rule(_: object, saved: Mapping[str, Any]) -> None:
        """Its loader writes straight into the state, past `load_state_dict` and its checks."""
        if others := {group.get(RULE_KEY, name) for group in saved["param_groups"]} - {name}:
            raise ValueError(f"This checkpoint was saved by {others.pop()}. Build that in place of {name}.")
        optimizer._clock.steps = 0  # The next step takes it from the state.

    zero.owner.register_load_state_dict_pre_hook(check_rule)
    optimizer._zero = zero
    with Agreement(zero.groups).together():
        yield zero.without_defaults(params)
