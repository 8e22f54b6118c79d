"""AdEMAMix."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr
from ravine._expressions.functions import at_most, average, exp, log, sqrt
from ravine._formats.roles import Role
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.options import DECAY_RATE, NON_NEGATIVE, optional, parse_flag, several, whole
from ravine._rules.shared import cautious


class AdEMAMix(RuleOptimizer):
    """AdamW with a second, slow momentum (Pagliardini et al., arXiv 2409.03137), as bitsandbytes has it.

        m1, m2, v average g, g and g**2 with beta1, beta3 and beta2
        u = (m1 / (1 - beta1**t) + alpha * m2) / (sqrt(v / (1 - beta2**t)) + eps)
        p <- p - lr * (u + weight_decay * p)

    `t_alpha` and `t_beta3` warm alpha and beta3 up over that many steps. State: three values a
    weight, of which m2 is never narrower than 8 bits. AdamW's settings carry over.
    """

    _options: ClassVar = {
        "betas": several(3, DECAY_RATE),
        **dict.fromkeys(("alpha", "eps"), NON_NEGATIVE),
        **dict.fromkeys(("t_alpha", "t_beta3"), optional(whole(1))),
        "caution": parse_flag,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        (beta1, beta2, beta3), alpha = o.betas, o.alpha
        if o.t_alpha is not None:
            alpha = alpha * at_most(x.count / o.t_alpha, 1)
        if o.t_beta3 is not None:  # The half-life grows evenly from beta1's.
            beta3 = exp(1 / average(1 / log(beta3), 1 / log(beta1), at_most(x.count / o.t_beta3, 1)))
        fast = x.store("exp_avg", average(x.state("exp_avg", Role.AVERAGE), x.grad, beta1))
        slow = x.store("exp_avg_slow", average(x.state("exp_avg_slow", Role.SLOW_AVERAGE), x.grad, beta3))
        v = x.store("exp_avg_sq", average(x.state("exp_avg_sq", Role.SQUARES), x.grad * x.grad, beta2))
        root = sqrt(1 - beta2**x.count)
        direction = (fast * (root / (1 - beta1**x.count)) + slow * (root * alpha)) / (sqrt(v) + o.eps * root)
        return x.weight - o.lr * (cautious(direction, x.grad, o) + o.weight_decay * x.weight)
