"""GaLore and APOLLO, which keep Adam's moments for a projection of the gradient."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ravine import rules
from ravine._patterns import first_matches
from ravine._rules import routing
from ravine._rules.routing import Group
from ravine._rules.shared import BETAS, EPS, adam_in_torch, bias_correction, moments
from ravine.rules import Expr, MatrixState, Step, option

_LIMITER = 1.01


def _is_left(proj_type: str, rows: int, columns: int) -> bool:
    return {"std": rows < columns, "reverse_std": rows >= columns}.get(proj_type, proj_type == "left")


def _projected(grad: Tensor, group: Mapping[str, Any], state: MatrixState) -> tuple[Tensor, Tensor, bool]:
    """The projected gradient, Adam's update for it, and whether the projection is from the left."""
    is_left, projection = _is_left(group["proj_type"], *grad.shape[1:]), state["projection"]
    rank = group["rank"]
    period, phase = divmod(state.count - 1, group["update_proj_gap"])
    if not phase and group.get("proj") == "random":  # drawn on the CPU, so that every device gets the same
        seeds = (seed % 1_000_000_007 + 1_000_003 * period for seed in state.seeds)
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        drawn = [torch.randn(projection.shape[1:], generator=source, device="cpu") for source in generators]
        state["projection"] = projection = torch.stack(drawn).to(grad) / rank**0.5
    elif not phase:
        left, _, right = torch.linalg.svd(grad.nan_to_num(0, 0, 0), full_matrices=False)
        state["projection"] = projection = left[:, :, :rank] if is_left else right[:, :rank]
    projection = projection.contiguous()
    low = projection.mT @ grad if is_left else grad @ projection.mT
    update = adam_in_torch(low, state["exp_avg"], group["betas"], group["eps"], state, group["correct_bias"])
    return low, update, is_left


def _galore(grad: Tensor, group: Mapping[str, Any], state: MatrixState) -> Tensor:
    _, update, is_left = _projected(grad, group, state)
    update *= group["scale"]
    return state["projection"] @ update if is_left else update @ state["projection"]


def _apollo(grad: Tensor, group: Mapping[str, Any], state: MatrixState) -> Tensor:
    low, update, is_left = _projected(grad, {**group, "correct_bias": False}, state)
    dims = (1, 2) if group["scale_type"] == "tensor" else 1 if is_left else 2
    factor: Tensor = update.norm(dim=dims, keepdim=True) / (low.norm(dim=dims, keepdim=True) + 1e-8)
    front, back = (group["scale"] ** 0.5, 1) if group["scale_front"] else (1, group["scale"] ** 0.5)
    update = grad * (factor * front)
    if not group["disable_nl"]:  # The norm may grow by 1% a step. After a norm of 0 it starts again.
        size, last = update.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True), state["scaled_grad"]
        limiter = torch.where(last > 0, (size / (last + 1e-8) / _LIMITER).clamp(min=1), 1)
        state["scaled_grad"] = size / limiter
        back = back / limiter
    beta1, beta2 = group["betas"]
    correction = (1 - beta2**state.count) ** 0.5 / (1 - beta1**state.count) if group["correct_bias"] else 1
    return update.mul_(back * correction)


def _with_projection(function: Callable[..., Tensor], **more_state: Any) -> Callable[..., Expr]:
    def low_rank(
        x: Step,
        update: Expr,
        betas: tuple[Expr, Expr] = BETAS,
        eps: Expr = EPS,
        correct_bias: bool = option(True, "Corrects both averages for starting at zero."),
        rank: Expr = option(128, "The projection's rank.", "[1, inf)", kind=int),
        update_proj_gap: Expr = option(200, "The steps between two projections.", "[1, inf)", kind=int),
        scale: Expr = option(1.0, "Multiplies a matrix's update. APOLLO uses its square root.", "(0, inf)"),
        proj_type: str = option(
            "std",
            "Which side of a matrix to project. The default, std, is the shorter one.",
            ("std", "reverse_std", "left", "right"),
        ),
        target_modules: str | None = option(
            None, "Names or patterns of a module's linear layers, or all-linear.", kind=str
        ),
        use_adamw: bool = routing.USE_ADAMW,
        matrices: str | None = routing.MATRICES,
        form: tuple[int, bool] = rules.switch(lambda group: (group["rank"], group.get("proj") == "random")),
    ) -> Expr:
        if use_adamw or not x.is_matrix:
            m, v = moments(x, update, betas)
            return m * (bias_correction(betas, x.count) if correct_bias else 1) / (rules.sqrt(v) + eps)

        def state(rows: int, columns: int) -> dict[str, Any]:
            size = form[0] if form[1] else min(form[0], rows, columns)
            shapes = (rows, size), (size, columns)
            projection, low = shapes if _is_left(proj_type, rows, columns) else shapes[::-1]
            states = {"exp_avg": (low, "average"), "exp_avg_sq": (low, "squares")}
            return states | {"projection": (projection, "exact")} | more_state

        return x.apply(function, update, matrices, state)

    return low_rank


def _apollos_options(
    x: Step,
    update: Expr,
    proj: str = option("random", "How the projection is found.", ("random", "svd")),
    scale_type: str = option(
        "channel",
        "Whether to scale each channel separately, or the tensor as a whole.",
        ("channel", "tensor"),
    ),
    scale_front: bool = option(False, "Applies the scale before the limit on the norm's growth."),
    disable_nl: bool = option(False, "Removes the limit on the growth of the update's norm."),
) -> Expr:
    return update


def _matches(target: str, names: list[str]) -> set[str]:
    found = {name for name in names if target in name or target in ("all-linear", "all_linear")}
    with contextlib.suppress(re.error):
        found |= first_matches([target], names, "fullmatch").keys()
    return found


def _route(model: nn.Module, options: Mapping[str, Any]) -> list[Group]:
    hidden, targets = routing.hidden_stacks(model), options.get("target_modules")
    if targets and targets != "all":
        words = (targets if isinstance(targets, str) else " ".join(targets)).replace(",", " ").split()
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
        }
        names = {name for word in words for name in _matches(word, list(layers))}
        hidden = {layers[name].get_parameter("weight"): "" for name in names}
        if not hidden:
            remedy = "Use parts of their names, or all-linear."
            raise ValueError(f"target_modules={targets!r} matches no linear layer. {remedy}")
    return routing.groups(model, hidden, {"use_adamw": False}, {"use_adamw": True}, options)


def _prepare(arguments: dict[str, Any]) -> None:
    """In the original packages, the groups that have a rank are the projected ones."""
    groups = arguments["params"] if isinstance(arguments["params"], list | tuple) else ()
    if any(isinstance(group, dict) and "rank" in group for group in groups):
        for group in groups:
            group.setdefault("use_adamw", "rank" not in group)


class GaLore(
    routing.Routed,
    transforms=[_with_projection(_galore)],
    names={"galore": {}, "galore_adamw": {}},
    kind="adam",
    signature="lr betas eps weight_decay correct_bias",
    fixed={"use_adamw": False},
    route=_route,
    prepare=_prepare,
    complete=routing.check_matrices,
    eps=1e-6,
    scale=0.25,
):
    """AdamW on a low-rank projection of the gradient (Zhao et al., arXiv 2403.03507), as in galore-torch.

        P = the leading singular vectors of g, renewed every update_proj_gap steps
        p <- p - lr * (scale * P adam(P^T g) + weight_decay * p)

    Given a module, it projects the hidden matrices, or the layers in `target_modules`. The other
    parameters use plain AdamW, in a group with `use_adamw=True`. With `scale=1`, AdamW's lr carries over.

    State for an m x n matrix with m < n: two moments of rank x n, and `P` of m x rank. In distributed
    training every process keeps all of it.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 10))
        >>> optimizer = ravine.GaLore(model, rank=8)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
        >>> tuple(optimizer.state[model[0].weight]["exp_avg"].shape)  # the weight is 96 x 64
        (96, 8)
    """


class APOLLO(
    routing.Routed,
    transforms=[_with_projection(_apollo, scaled_grad=((1, 1), "exact")), _apollos_options],
    names={"apollo": {}, "apollo_adamw": {}},
    kind="adam",
    signature="lr betas eps weight_decay correct_bias scale_front disable_nl",
    fixed={"use_adamw": False},
    route=_route,
    prepare=_prepare,
    complete=routing.check_matrices,
    eps=1e-6,
):
    """Scales each channel as Adam would scale a random projection of it (Zhu et al., arXiv 2412.05270).

        s = |adam(P^T g)| / |P^T g|, for each channel
        p <- p - lr * (sqrt(scale) * s * g + weight_decay * p)

    The update's norm grows by at most 1% per step. The arguments are those of apollo-torch. It chooses a
    module's matrices as `GaLore` does, and `ravine.translate` converts AdamW's settings.

    State: as in `GaLore`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 10))
        >>> optimizer = ravine.APOLLO(model, rank=8)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
        >>> tuple(optimizer.state[model[0].weight]["exp_avg"].shape)  # the weight is 96 x 64
        (96, 8)
    """
