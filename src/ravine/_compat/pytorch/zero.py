"""ZeroRedundancyOptimizer deals whole parameters out to the ranks, and builds an optimizer on each."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ravine._compat.averaging import is_schedule_free
from ravine._compat.callers import caller
from ravine._compat.flat_shards import why_not_some_tensors
from ravine._distributed.agreement import Agreement
from ravine._optimizer.added import RULE_KEY
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.planner import Partition, Planner
from ravine._runtime.plan import Batch
from ravine._torch import zero_partition


def _refuse(partition: Partition, reason: str) -> None:
    if reason and partition.groups:  # A single rank holds everything.
        raise ValueError(f"ZeroRedundancyOptimizer gives each rank some of the parameters, so {reason}")


@contextlib.contextmanager
def when_built(optimizer: Optimizer, arguments: dict[str, Any]) -> Iterator[None]:
    """If one rank's share of the parameters is refused, all ranks raise."""
    if not (frame := caller("torch.distributed.optim.zero_redundancy_optimizer", "_init_local_optimizer")):
        yield
        return
    zero, stepper, name = frame.f_locals["self"], optimizer._stepper, optimizer._rule.name
    stepper.partition = partition = Partition(*zero_partition(zero))
    stepper.reset()
    if is_schedule_free(optimizer):
        _refuse(partition, "eval() would average only those. Use FSDP2, or plain DDP.")

    def check_rule(_: object, saved: Mapping[str, Any]) -> None:
        """Its loader writes straight into the state, past `load_state_dict` and its checks."""
        if others := {group.get(RULE_KEY, name) for group in saved["param_groups"]} - {name}:
            raise ValueError(f"This checkpoint was saved by {others.pop()}. Build that in place of {name}.")
        stepper.clock.steps = 0  # The next step takes it from the state.

    zero.register_load_state_dict_pre_hook(check_rule)
    # It copies the constructor's arguments into each group, where some mean something else.
    arguments["params"] = [
        {key: value for key, value in group.items() if value is not zero.defaults.get(key, zero)}
        for group in arguments["params"]
    ]
    with Agreement(partition.groups).together():
        yield


def check(optimizer: Any, planner: Planner, batch: Batch, members: Any) -> None:
    if planner.partition:
        for traits in batch.traits:
            reason = why_not_some_tensors(planner.rule, traits, "call torch.nn.utils.clip_grad_norm_()")
            _refuse(planner.partition, reason)
