"""Lion."""

from typing import Any

from ravine.rules import Expr, Optimizer, Step, average, cautious, option, sign


def scale_by_lion(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr] = option(
        (0.9, 0.99), "The momentum's share of the update, and its decay rate.", "[0, 1]"
    ),
) -> Expr:
    momentum = x.state("exp_avg")
    x.store("exp_avg", average(momentum, update, betas[1]))
    return sign(average(momentum, update, betas[0]))


def _prepare(arguments: dict[str, Any]) -> None:
    if arguments["decoupled_weight_decay"]:
        arguments.update(decay_scaling="schedule", decay_base_lr=arguments["lr"])


class Lion(
    Optimizer,
    transforms=[scale_by_lion, cautious],
    names={
        "lion": {},
        "decoupled_lionw": {"decay_scaling": "schedule"},
        "decoupled_lionw_8b": {"decay_scaling": "schedule", "lr": 1e-3, "state_format": "8bit"},
    },
    kind="lion",
    signature="lr betas weight_decay use_triton decoupled_weight_decay",
    presets={"decoupled_weight_decay": option(False, "Divides weight_decay by the constructor's lr.")},
    prepare=_prepare,
    lr=1e-4,
):
    """Lion: steps by the sign of a momentum (Chen et al., arXiv 2302.06675).

        p <- p - lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m <- beta2 * m + (1 - beta2) * g

    The arguments are those of lion-pytorch. `decoupled_weight_decay=True` means
    `decay_scaling="schedule"`, with the constructor's lr as every group's initial lr.

    Coming from AdamW, divide lr by 3 or more and multiply weight_decay by the same factor, or use
    `ravine.translate`.

    State: 4 bytes per parameter in fp32, 1.06 with `state_format="8bit"` and 0.56 with `"4bit"`.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Lion([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])
    """
