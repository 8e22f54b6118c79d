"""Muon."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step, Transform
from ravine._expressions.expr import Expr
from ravine._expressions.functions import average
from ravine._formats.roles import Role
from ravine._optimizer.base import NamedLikeTorchs
from ravine._optimizer.options import (
    DECAY_RATE,
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    one_of,
    optional,
    parse_flag,
    several,
    whole,
)
from ravine._optimizer.settings import Group
from ravine._rules.adam import adam_direction
from ravine._rules.muon_groups import muon_groups
from ravine._rules.shared import cautious


def _orthogonalised(update: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Newton-Schulz steps towards the nearest orthogonal matrix, times the factor for its shape."""
    if not update.numel():
        return update
    x = update.flatten(1)
    rows, columns = x.shape
    x = x.float() if x.is_cpu else x  # Few CPUs multiply bf16 matrices quickly.
    x = x.T if rows > columns else x
    x = x / x.norm(dim=1).norm().clamp(min=group["eps"])  # by rows: the same sum on any number of threads
    a, b, c = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
    factor = 0.2 * math.sqrt(max(rows, columns)) if matches_adamw else math.sqrt(max(1, rows / columns))
    return (factor * (x.T if rows > columns else x)).reshape(update.shape)


def muon_step(x: Step, o: Options, orthogonalise: Transform) -> Expr:
    if o.use_muon and x.is_matrix:
        m = x.store("momentum_buffer", average(x.state("momentum_buffer", Role.AVERAGE), x.grad, o.momentum))
        direction = x.transform(orthogonalise, average(m, x.grad, o.momentum) if o.nesterov else m)
    else:
        direction = adam_direction(x, x.grad, o.adamw_betas, o.adamw_eps)
    return x.weight - o.lr * (cautious(direction, x.grad, o) + o.weight_decay * x.weight)


class Muon(NamedLikeTorchs):
    """Steps by the orthogonalised momentum (Jordan et al., 2024), with the arguments of `torch.optim.Muon`.

        m <- momentum * m + (1 - momentum) * g
        p <- p - lr * (factor * orthogonalise(momentum * m + (1 - momentum) * g) + weight_decay * p)

    Given a module, it sends biases, norms, embeddings and the output layer to AdamW, in a group with
    `use_muon=False` and lr `adamw_lr`. Given parameters, it can tell only vectors, and sends those.
    A convolution is a matrix with a row for each output channel. State: one value a weight. With
    `adjust_lr_fn="match_rms_adamw"`, AdamW's lr and weight_decay carry over.
    """

    _options: ClassVar = {
        "momentum": DECAY_RATE,
        "ns_coefficients": several(3, FINITE),
        "ns_steps": whole(0),
        "adjust_lr_fn": optional(one_of("original", "match_rms_adamw")),
        "adamw_betas": several(2, DECAY_RATE),
        **dict.fromkeys(("eps", "adamw_eps"), POSITIVE),
        **dict.fromkeys(("nesterov", "use_muon", "caution"), parse_flag),
    }

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float | None = None,
        adamw_betas: Sequence[float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        adamw_lr = optional(NON_NEGATIVE)("adamw_lr", adamw_lr)
        params = muon_groups(params) if isinstance(params, nn.Module) else params
        super().__init__(locals() | {"use_muon": True})

    def _defaults_for(self, written: Group) -> Group:
        lr = written.get("adamw_lr", self.defaults["adamw_lr"])
        is_adamw = lr is not None and not parse_flag("use_muon", written.get("use_muon", True))
        return self.defaults | {"lr": lr} if is_adamw else self.defaults

    def _check_parameters(self, group: Group) -> None:
        super()._check_parameters(group)
        if group["adamw_lr"] is not None and group["use_muon"] and any(p.ndim < 2 for p in group["params"]):
            raise ValueError(
                "adamw_lr needs the vectors in a group with use_muon=False. Pass the module instead."
            )

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        return muon_step(x, o, _orthogonalised)
