"""What a rule cannot do on a share of the model. It is refused from the options alone, so on every rank."""

from ravine._compiler.program import Program, program_for
from ravine._compiler.trace import StepFunction, Traits, Variant

USE_FSDP2 = "Shard with torch.distributed.fsdp.fully_shard (FSDP2), or use plain DDP."


def _for_a_matrix(rule: StepFunction, traits: Traits) -> Program:
    return program_for(Variant(rule, traits, "float32", "float32", ndim=2, block=0))


def why_not_some_tensors(rule: StepFunction, traits: Traits, clipping: str) -> str:
    """Empty if the rule is right on some of the parameters. `clipping` says how to clip instead."""
    if (program := _for_a_matrix(rule, traits)).reports:
        return f"this rule would find another step size on each rank. {USE_FSDP2}"
    if any(stage.pooled for stage in program.stages):
        return f"max_grad_norm would clip by each rank's own norm. Pass max_grad_norm=None and {clipping}."
    return ""


def check_flat(rule: StepFunction, traits: Traits, wrapper: str, clipping: str) -> None:
    program, state_format = _for_a_matrix(rule, traits), dict(traits)["state_format"]
    reason = why_not_some_tensors(rule, traits, clipping)
    if not program.reports and any(x.transforms or set(x.sums) - set(x.pooled) for x in program.stages):
        reason = f"this rule's norms, means or matrix products would not be those of a tensor. {USE_FSDP2}"
    elif not reason and state_format in ("8bit", "4bit") and program.states:
        reason = f'{state_format} state has no rows for its blocks. Pass state_format="bf16", or use FSDP2.'
    if reason:
        raise ValueError(f"{wrapper} gives each rank flat slices, so {reason}")
