"""Stochastic gradient descent."""

from typing import Any

from ravine import rules
from ravine._rules.shared import CAUTION
from ravine.rules import Expr, Step, option, where


def _momentum(
    x: Step,
    update: Expr,
    momentum: Expr = option(0.0, "The momentum's decay rate.", "[0, inf)"),
    dampening: Expr = option(0.0, "The share of the gradient that the momentum leaves out."),
    nesterov: bool = option(False, "Uses Nesterov's momentum."),
    caution: bool = CAUTION,
    has_momentum: bool = rules.switch(lambda group: group["momentum"] != 0),
) -> Expr:
    if not has_momentum:
        return update
    gain = where(x.count == 1, 1, 1 - dampening)
    buffer = x.store("momentum_buffer", momentum * x.state("momentum_buffer") + gain * update)
    return rules.cautious(x, update + momentum * buffer if nesterov else buffer, caution)


def _prepare(arguments: dict[str, Any]) -> None:
    """As in torch, only the constructor refuses it, so a checkpoint with such a value opens."""
    if not 0 <= arguments["dampening"] <= 1:
        raise ValueError(f"dampening must lie in [0, 1], not {arguments['dampening']}.")


def _check(group: dict[str, Any]) -> None:
    if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
        raise ValueError("nesterov=True needs a momentum above 0 and dampening=0.")


class SGD(
    rules.Optimizer,
    transforms=[rules.maximize, rules.l2_decay, _momentum],
    names={"sgd": {}, "decoupled_sgdw": {"decay_scaling": "schedule"}},
    kind="sgd",
    signature="lr momentum dampening weight_decay nesterov * maximize foreach differentiable fused",
    prepare=_prepare,
    check=_check,
    sparse=lambda group: None if group["momentum"] or group["weight_decay"] else "same",
):
    """SGD with momentum, with the arguments of `torch.optim.SGD`.

        b <- momentum * b + (1 - dampening) * g      (b = g on the first step)
        p <- p - lr * b                              (g + momentum * b with nesterov)

    Weight decay is added to the gradient, unless `decay_scaling="schedule"` makes this Composer's
    DecoupledSGDW. Without momentum and weight decay, a sparse gradient updates only its own rows.

    State: none, or 4 bytes per parameter in fp32 with momentum.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.SGD([weight], lr=0.1, momentum=0.9)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8000, -1.6000])
    """
