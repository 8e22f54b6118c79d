"""FSDP1 and ZeroRedundancyOptimizer, which hand an optimizer a share of the model without saying so.

What they cannot run is refused from the groups' options alone, and so on every rank.
"""

import inspect
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ravine._engine.collectives import Groups
from ravine._engine.layout import Rule
from ravine._engine.program import Program, program_for
from ravine._engine.trace import Traits, Variant

_USE_FSDP2 = "Shard with torch.distributed.fsdp.fully_shard (FSDP2), or use plain DDP."
_OWN_STEP_SIZE = f"this rule would find another step size on each rank. {_USE_FSDP2}"
_OWN_NORM = "max_grad_norm would clip by each rank's own norm. Pass max_grad_norm=None and call"


def _for_a_matrix(rule: Rule, traits: Traits) -> Program:
    return program_for(Variant(rule, traits, "float32", "float32", is_matrix=True, block=0))


def _clips(program: Program) -> bool:
    return any(stage.pooled for stage in program.stages)


def check_fsdp1(rule: Rule, traits: Traits, params: Iterable[Tensor]) -> None:
    """For one group's parameters, with or without gradients: a rank has none for what it does not hold."""
    if not any(hasattr(param, "_fsdp_flattened") for param in params):
        return
    program, state_format = _for_a_matrix(rule, traits), dict(traits)["state_format"]
    if program.reports:
        reason = _OWN_STEP_SIZE
    elif any(stage.transforms or set(stage.sums) - set(stage.pooled) for stage in program.stages):
        reason = f"this rule's norms, means or matrix products would not be those of a tensor. {_USE_FSDP2}"
    elif _clips(program):
        reason = f"{_OWN_NORM} the FSDP module's clip_grad_norm_()."
    elif state_format in ("8bit", "4bit") and program.states:
        reason = f'{state_format} state has no rows for its blocks. Pass state_format="bf16", or use FSDP2.'
    else:
        return
    raise ValueError(f"FullyShardedDataParallel (FSDP1) gives each rank flat slices, so {reason}")


class Zero:
    """The ZeroRedundancyOptimizer that has dealt whole parameters out, some of them to this optimizer."""

    def __init__(self, owner: Any) -> None:
        self.owner = weakref.proxy(owner)
        self.groups: Groups = {owner.process_group: owner._default_device} if owner.world_size > 1 else {}

    @classmethod
    def constructing(cls) -> "Zero | None":
        """It passes its optimizer nothing but groups and options, so only the call stack tells."""
        if not (module := sys.modules.get("torch.distributed.optim")):
            return None
        wanted = module.ZeroRedundancyOptimizer._init_local_optimizer.__code__
        frame = inspect.currentframe()
        while frame and frame.f_code is not wanted:
            frame = frame.f_back
        return cls(frame.f_locals["self"]) if frame else None

    def without_defaults(self, groups: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """It copies the constructor's arguments into each group, where some mean something else."""
        given = self.owner.defaults
        return [{k: v for k, v in group.items() if k not in given or v is not given[k]} for group in groups]

    def numbers(self, params: Sequence[Tensor]) -> list[int]:
        """Places in the whole model's list, so that rounding noise does not depend on who holds what."""
        return [self.owner._param_to_index[param] for param in params]

    def check(self, rule: Rule, traits: Traits) -> None:
        program = _for_a_matrix(rule, traits)
        if program.reports:
            self.refuse(_OWN_STEP_SIZE)
        if _clips(program):
            self.refuse(f"{_OWN_NORM} torch.nn.utils.clip_grad_norm_().")

    def refuse(self, reason: str) -> None:
        if self.groups:  # A single rank holds everything.
            raise ValueError(f"ZeroRedundancyOptimizer gives each rank some of the parameters, so {reason}")
