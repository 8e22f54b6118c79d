"""SOAP."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ravine import rules
from ravine._rules import routing
from ravine._rules.shared import BETAS, POSITIVE_EPS, adam_in_torch
from ravine.rules import Expr, MatrixState, Step, option

_DIMS = {"L": 1, "R": 2}


def _rotated(x: Tensor, bases: Mapping[str, Tensor], back: bool = False) -> Tensor:
    if "L" in bases:
        x = (bases["L"] if back else bases["L"].mT) @ x
    return x @ (bases["R"].mT if back else bases["R"]) if "R" in bases else x


def _update_factors(
    grad: Tensor, bases: Mapping[str, Tensor], group: Mapping[str, Any], state: MatrixState
) -> None:
    share = (1 - group["shampoo_beta"]) / (1 - group["shampoo_beta"] ** state.count)
    terms = dict.fromkeys(bases, grad)
    if group["use_kl_shampoo"] and len(bases) == 2:  # Each side sees the gradient whitened by the other.
        roots = {
            side: (state[f"eigenvalues_{side}"].clamp(min=group["eps"]) * grad.shape[dim]).rsqrt()
            for side, dim in _DIMS.items()
        }
        terms = {"L": grad @ bases["R"] * roots["R"], "R": bases["L"].mT @ grad * roots["L"].mT}
    for side, term in terms.items():
        term = term if side == "L" else term.mT
        state[side] = state[side].baddbmm(term, term.mT, beta=1 - share, alpha=share)
        if f"eigenvalues_{side}" in state:
            seen = (term.mT @ bases[side]).square_().sum(1, keepdim=True)
            state[f"eigenvalues_{side}"] = state[f"eigenvalues_{side}"].lerp(seen, share)


def _new_basis(side: str, basis: Tensor, state: MatrixState) -> Tensor:
    """One step of orthogonal iteration, largest eigenvalue first. Columns keep their places, as the
    squares do."""
    factor = state[side].nan_to_num(0, 0, 0)
    if state.count == 1:
        scaled = factor / factor.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
        scaled.diagonal(dim1=1, dim2=2).add_(1e-6)  # LAPACK may not converge on rows of zeros.
        basis = torch.linalg.eigh(scaled)[1].flip(2)
    else:
        product = factor @ basis
        order = (product * basis).sum(1, keepdim=True).argsort(descending=True, stable=True).expand_as(basis)
        basis = torch.empty_like(product).scatter_(2, order, torch.linalg.qr(product.gather(2, order))[0])
    state[f"Q_{side}"] = basis = basis.contiguous()
    if f"eigenvalues_{side}" in state:
        state[f"eigenvalues_{side}"] = (factor @ basis * basis).sum(1, keepdim=True)
    return basis


def _adam_in_eigenbasis(grad: Tensor, group: Mapping[str, Any], state: MatrixState) -> Tensor:
    bases = {side: state[f"Q_{side}"] for side in _DIMS if side in state}
    if state.count == 1:
        bases = {side: torch.diag_embed(torch.ones_like(each[:, 0])) for side, each in bases.items()}
    _update_factors(grad, bases, group, state)
    m = state["exp_avg"]
    if (state.count - 1) % group["precondition_frequency"] == 0:
        m = _rotated(m, bases, back=True)
        bases = {side: _new_basis(side, basis, state) for side, basis in bases.items()}
        m = _rotated(m, bases)
        if state.is_rounded("exp_avg"):
            # Its rounding errors have leaked into directions that have no second moment. So hold it to
            # twice the largest step that Adam can take.
            most = 2 * max(1, (1 - group["betas"][0]) / (1 - group["betas"][1]) ** 0.5)
            limit = most * (state["exp_avg_sq"].sqrt() + group["eps"])
            m = m.clamp(-limit, limit)
    root = (1 - group["betas"][1] ** state.count) ** 0.5
    update = adam_in_torch(_rotated(grad, bases), m, group["betas"], group["eps"] * root, state)
    return _rotated(update, bases, back=True)


def _soap(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr] = BETAS,
    shampoo_beta: Expr = option(0.95, "The decay rate of the two factors.", "[0, 1)"),
    eps: Expr = POSITIVE_EPS,
    precondition_frequency: Expr = option(
        10, "The steps between two updates of the bases.", "[1, inf)", kind=int
    ),
    max_precond_dim: Expr = option(4096, "A longer side of a matrix gets no factor.", "[0, inf)", kind=int),
    use_kl_shampoo: bool = option(False, "Estimates the factors as KL-Shampoo does (arXiv 2509.03378)."),
    use_adamw: bool = routing.USE_ADAMW,
    matrices: str | None = routing.MATRICES,
    limit: int = rules.switch(lambda group: group["max_precond_dim"]),
) -> Expr:
    if use_adamw or not x.is_matrix:
        return rules.scale_by_adam(x, update, betas, eps, amsgrad=False)

    def state(*shape: int) -> dict[str, Any]:
        sizes = {side: size for side, size in zip(_DIMS, shape, strict=True) if size <= limit}
        exact = {name: ((n, n), "exact") for side, n in sizes.items() for name in (side, f"Q_{side}")}
        if use_kl_shampoo and len(sizes) == 2:
            exact |= {f"eigenvalues_{side}": ((1, size), "exact") for side, size in sizes.items()}
        return {"exp_avg": (shape, "average"), "exp_avg_sq": (shape, "squares"), **exact}

    return x.apply(_adam_in_eigenbasis, update, matrices, state)


def _route(model: nn.Module, options: Mapping[str, Any]) -> list[routing.Group]:
    hidden = routing.hidden_stacks(model)
    return routing.groups(model, hidden, {"use_adamw": False}, {"use_adamw": True}, options)


class SOAP(
    routing.Routed,
    transforms=[_soap],
    names={"soap": {}, "kl_soap": {"use_kl_shampoo": True}},
    kind="adam",
    signature="lr betas shampoo_beta eps weight_decay precondition_frequency max_precond_dim",
    fixed={"use_adamw": False},
    route=_route,
    complete=routing.check_matrices,
    lr=3e-3,
    betas=(0.95, 0.95),
    weight_decay=0.01,
):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv 2409.11321).

        L, R = moving averages of g g^T and g^T g
        Q_L, Q_R = their eigenvectors, refined every precondition_frequency steps
        p <- p - lr * (Q_L adam(Q_L^T g Q_R) Q_R^T + weight_decay * p)

    Given a module, SOAP takes only the hidden matrices. The other parameters use AdamW, in a group with
    `use_adamw=True`. AdamW's lr and weight_decay carry over.

    State: Adam's, plus two fp32 matrices of n x n for each side of length n up to `max_precond_dim`. In
    distributed training every process keeps all of it.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 10))
        >>> optimizer = ravine.SOAP(model, lr=1e-3)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
        >>> [(len(group["params"]), group["use_adamw"]) for group in optimizer.param_groups]
        [(1, False), (3, True)]
    """
