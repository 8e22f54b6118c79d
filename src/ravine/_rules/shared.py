"""Terms that several rules have in common."""

from collections.abc import Sequence

from torch import Tensor

from ravine.rules import Expr, MatrixState, Reference, Step, l2_decay, option, sqrt, where

BETAS = option((0.9, 0.999), "The decay rates of the first and second moments.", "[0, 1)")
EPS = option(1e-8, "Added to the root of the second moment.", "[0, inf)")
POSITIVE_EPS = option(1e-8, "Added to the root of the second moment.", "(0, inf)")
CAUTION = option(False, "Drops the elements of the momentum that disagree with the gradient.")


def moments(x: Step, grad: Expr, betas: Sequence[Expr]) -> tuple[Expr, Expr]:
    return x.average("exp_avg", grad, betas[0]), x.average("exp_avg_sq", grad * grad, betas[1], "squares")


def bias_correction(betas: Sequence[Expr], count: Expr) -> Expr:
    return sqrt(1 - betas[1] ** count) / (1 - betas[0] ** count)


def torchs_decay(
    x: Step,
    update: Expr,
    decoupled_weight_decay: bool = option(False, "Decays the weights directly, as AdamW does."),
) -> Expr:
    return update if decoupled_weight_decay else l2_decay(x, update)


def unless_frozen(value: Expr | float, lr: Expr, frozen: float = 0) -> Expr:
    """For rules in which lr 0 would not stop a group by itself."""
    return where(lr > 0, value, frozen)


def torchs(
    name: str, options: str, state: str, optional: str = "", decoupled: bool | str = False
) -> Reference:
    """A class of `torch.optim`, with the keys that only it has."""
    return Reference(
        f"torch's {name}",
        f"torch.optim.{name}",
        options=f"lr eps weight_decay {options}",
        optional=f"maximize {optional}",
        inert={"foreach": None, "differentiable": False, "capturable": False},
        off="differentiable",
        state=state,
        step="tensor",
        decoupled=decoupled,
        is_shardable=True,
    )


def adam_in_torch(
    grad: Tensor, m: Tensor, betas: Sequence[float], eps: float, state: MatrixState, is_corrected: bool = True
) -> Tensor:
    """For moments of another shape or basis than the parameter's. `eps` is added before the bias
    correction."""
    beta1, beta2 = map(float, betas)
    state["exp_avg"] = m = m.lerp(grad, 1 - beta1)
    state["exp_avg_sq"] = v = (beta2 * state["exp_avg_sq"]).addcmul_(grad, grad, value=1 - beta2)
    correction = (1 - beta2**state.count) ** 0.5 / (1 - beta1**state.count) if is_corrected else 1
    return (m / v.sqrt().add_(eps)).mul_(correction)
