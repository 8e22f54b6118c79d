"""Terms that several rules have in common."""

from ravine._engine.trace import Options
from ravine._expressions.expr import Expr, Value, where
from ravine._expressions.functions import at_least, mean


def cautious(direction: Expr, grad: Expr, o: Options) -> Expr:
    """With `caution`, keeps the elements that agree with the gradient (Liang et al., arXiv 2411.16085)."""
    if not o.caution:
        return direction
    agrees = where(direction * grad > 0, 1, 0)
    return direction * agrees * (1 / at_least(mean(agrees), 1e-3))


def split_decay(weight: Expr, grad: Expr, o: Options, decoupled: bool) -> tuple[Expr, Value]:
    """The gradient and the rate of decoupled decay. Decay that is not decoupled joins the gradient (L2)."""
    if decoupled or o.decay_scaling == "schedule":
        return grad, o.weight_decay
    return grad + o.weight_decay * weight, 0.0


def unless_frozen(value: Value, o: Options, frozen: float = 0) -> Expr:
    """For rules in which lr 0 would not stop a group by itself."""
    return where(o.lr > 0, value, frozen)
