"""FSDP1, DeepSpeed and ZeroRedundancyOptimizer hand an optimizer a share of the model without saying so.

What they cannot run is refused from the groups' options alone, and so on every rank.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ravine._engine.agreement import Groups
from ravine._engine.callers import caller, frames_in
from ravine._engine.layout import Rule
from ravine._engine.program import Program, program_for
from ravine._engine.trace import Traits, Variant

_FLATTENING = {"ZeROOptimizer", "FP16_Optimizer"}
_USE_FSDP2 = "Shard with torch.distributed.fsdp.fully_shard (FSDP2), or use plain DDP."
_OWN_STEP_SIZE = f"this rule would find another step size on each rank. {_USE_FSDP2}"
_OWN_NORM = "max_grad_norm would clip by each rank's own norm. Pass max_grad_norm=None and"


def _for_a_matrix(rule: Rule, traits: Traits) -> Program:
    return program_for(Variant(rule, traits, "float32", "float32", ndim=2, block=0))


def _clips(program: Program) -> bool:
    return any(stage.pooled for stage in program.stages)


def _check_flat(rule: Rule, traits: Traits, wrapper: str, clipping: str) -> None:
    program, state_format = _for_a_matrix(rule, traits), dict(traits)["state_format"]
    if program.reports:
        reason = _OWN_STEP_SIZE
    elif any(stage.transforms or set(stage.sums) - set(stage.pooled) for stage in program.stages):
        reason = f"this rule's norms, means or matrix products would not be those of a tensor. {_USE_FSDP2}"
    elif _clips(program):
        reason = f"{_OWN_NORM} {clipping}."
    elif state_format in ("8bit", "4bit") and program.states:
        reason = f'{state_format} state has no rows for its blocks. Pass state_format="bf16", or use FSDP2.'
    else:
        return
    raise ValueError(f"{wrapper} gives each rank flat slices, so {reason}")


def check_fsdp1(rule: Rule, traits: Traits, params: Iterable[Tensor]) -> None:
    """For one group's parameters, with or without gradients: a rank has none for what it does not hold."""
    if any(hasattr(param, "_fsdp_flattened") for param in params):
        _check_flat(
            rule, traits, "FullyShardedDataParallel (FSDP1)", "call the FSDP module's clip_grad_norm_()"
        )


def deepspeed_wrappers() -> set[str]:
    """The classes, with their bases, of those of its wrappers that are calling."""
    owners = (type(frame.f_locals.get("self")) for frame in frames_in("deepspeed"))
    return {cls.__name__ for owner in owners for cls in owner.__mro__} & {"DeepSpeedOptimizer", *_FLATTENING}


def check_deepspeed(rule: Rule, traits: Traits, wrappers: set[str], has_eval: bool) -> None:
    if has_eval:
        raise ValueError(
            f"DeepSpeed steps a copy of the weights, so eval() would not reach the model. {_USE_FSDP2}"
        )
    if wrappers & _FLATTENING:
        _check_flat(rule, traits, "DeepSpeed", 'set "gradient_clipping" in its config')


class Zero:
    """The ZeroRedundancyOptimizer that has dealt whole parameters out, some of them to this optimizer."""

    def __init__(self, owner: Any) -> None:
        self.owner = weakref.proxy(owner)
        self.groups: Groups = {owner.process_group: owner._default_device} if owner.world_size > 1 else {}

    @classmethod
    def constructing(cls) -> "Zero | None":
        frame = caller("torch.distributed.optim.zero_redundancy_optimizer", "_init_local_optimizer")
        return cls(frame.f_locals["self"]) if frame else None

    def without_defaults(self, groups: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """It copies the constructor's arguments into each group, where some mean something else."""
        given = self.owner.defaults
        return [{k: v for k, v in group.items() if k not in given or v is not given[k]} for group in groups]

    def numbers(self, params: Sequence[Tensor]) -> list[int]:
        """Places in the whole model's list, so that random projections do not depend on who holds what."""
        return [self.owner._param_to_index[param] for param in params]

    def check(self, rule: Rule, traits: Traits) -> None:
        program = _for_a_matrix(rule, traits)
        if program.reports:
            self.refuse(_OWN_STEP_SIZE)
        if _clips(program):
            self.refuse(f"{_OWN_NORM} call torch.nn.utils.clip_grad_norm_().")

    def refuse(self, reason: str) -> None:
        if self.groups:  # A single rank holds everything.
            raise ValueError(f"ZeroRedundancyOptimizer gives each rank some of the parameters, so {reason}")
