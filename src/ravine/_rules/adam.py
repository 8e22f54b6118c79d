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

    State: two values a weight; three with `amsgrad`, whose squares are never narrower than bf16.
    Decay joins the gradient unless `decoupled_weight_decay` or `decay_scaling="schedule"` is set.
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
    """Adam with decoupled decay (Loshchilov and Hutter, arXiv 1711.05101), as `torch.optim.AdamW`.

    Each step also takes `lr * weight_decay * p` from the weight.
    """
