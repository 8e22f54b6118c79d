"""Adam and AdamW."""

from ravine._rules.shared import torchs_decay
from ravine.rules import Optimizer, cautious, maximize, scale_by_adam

_TRANSFORMS = maximize, torchs_decay, scale_by_adam, cautious


class Adam(
    Optimizer,
    transforms=_TRANSFORMS,
    names="adam",
    kind="adam",
    signature="lr betas eps weight_decay amsgrad * foreach maximize capturable differentiable fused",
):
    """Adam (Kingma and Ba, arXiv 1412.6980), with the arguments of `torch.optim.Adam`.

        m <- beta1 * m + (1 - beta1) * g
        v <- beta2 * v + (1 - beta2) * g**2
        p <- p - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    Weight decay is added to the gradient, unless `decoupled_weight_decay` or `decay_scaling="schedule"` is
    set.

    State: 8 bytes per parameter in fp32. `amsgrad` adds 4, and keeps the second moments in at least 16
    bits.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Adam([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])
    """


class AdamW(
    Adam,
    transforms=_TRANSFORMS,
    names={
        "adamw": {},
        "decoupled_adamw": {"decay_scaling": "schedule", "betas": (0.9, 0.95), "weight_decay": 1e-5},
    },
    kind="adam",
    signature="lr betas eps weight_decay amsgrad * maximize foreach capturable differentiable fused",
    fixed={"decoupled_weight_decay": True},
    weight_decay=1e-2,
):
    """Adam with decoupled weight decay (Loshchilov and Hutter, arXiv 1711.05101).

        m <- beta1 * m + (1 - beta1) * g
        v <- beta2 * v + (1 - beta2) * g**2
        u = (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)
        p <- p - lr * (u + weight_decay * p)

    The arguments are those of `torch.optim.AdamW`.

    State: 8 bytes per parameter in fp32, 2.13 with `state_format="8bit"` and 1.13 with `"4bit"`.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.AdamW([weight], lr=0.1, weight_decay=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8900, -1.8800])
    """
