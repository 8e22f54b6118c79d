"""llm-foundry's optimizer for runs that only evaluate."""

from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr
from ravine._optimizer.base import RuleOptimizer


class NoOp(RuleOptimizer):
    """Calls the closure and moves nothing. It takes no options, and its groups have lr 0."""

    def __init__(self, params: ParamsT) -> None:
        fixed = {
            "state_format": "auto",
            "weight_rounding": "stochastic",
            "decay_scaling": "lr",
            "backend": "auto",
        }
        super().__init__({"params": params, "lr": 0.0, "weight_decay": 0.0, "max_grad_norm": None, **fixed})

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        return x.weight
