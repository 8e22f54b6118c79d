"""What sort of rule an optimizer is. Ours say so; for another package's class there is only its name."""

import re
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from ravine._optimizer.optimizer import RuleOptimizer

# The first pattern found in the name gives the kind.
_PATTERNS = {
    "dadapt_lion": "dadaptlion",
    "prodigy": "prodigy",
    "dadapt_adam": "dadaptadam",
    "lion": "lion",
    "lamb": "lamb",
    "adafactor": "adafactor",
    "muon": "muon",
    "adam": "adam|ademamix",
    "adagrad": "^adagrad",
    "rmsprop": "rmsprop",
    "sgd": "^(decoupled|a)?sgd",
}


def kind_of(rule: type) -> str:
    if issubclass(rule, RuleOptimizer):
        return rule._rule.kind
    names = (base.__name__.lower() for base in rule.__mro__)
    kinds = (kind for name in names for kind, pattern in _PATTERNS.items() if re.search(pattern, name))
    return next(kinds, "other")


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """accelerate and Lightning hand out wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer


def decays_by_schedule(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    if isinstance(optimizer, RuleOptimizer):
        return bool(group["decay_scaling"] == "schedule")
    return bool(
        group.get("decouple_lr")  # optimi, FlashOptim
        or getattr(optimizer, "decoupled_wd", False)  # lion-pytorch
        or type(optimizer).__name__.startswith("Decoupled")  # Composer, llm-foundry
    )
