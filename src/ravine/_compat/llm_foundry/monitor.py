"""The three methods that Composer's OptimizerMonitor looks for on an optimizer."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ravine._distributed.sharding import is_sharded
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.steps import step_alone
from ravine._runtime.saved_form import packed
from ravine._torch import tree_map_only

Metrics = dict[str, Any]

_MOMENTS = ("exp_avg", "momentum_buffer")


def _whole(scalar: Any) -> Tensor:
    return cast(Tensor, scalar.full_tensor() if is_sharded(scalar) else scalar)


def _norm(tensor: Tensor) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return _whole(torch.linalg.vector_norm(tensor, dtype=wide))


def _next_update(self: Optimizer, param: Tensor, group: dict[str, Any]) -> Tensor:
    """What one more step with this gradient would add to the parameter, found by taking it on a copy."""
    copy = param.detach().clone()
    copy.grad_dtype = None
    copy.grad = param.grad
    state = tree_map_only(Tensor, Tensor.clone, packed(self.state[param]))
    step_alone(self._rule, self._rule.plain(group), copy, state)
    return copy.sub_(param)


@torch.no_grad()
def report_per_parameter_metrics(
    self: Optimizer, param: Tensor, name: str, optimizer_metrics: Metrics
) -> Metrics:
    """Adds the L2 norms of a parameter, its gradient, its momentum and its update, and changes nothing.

    No old weights are kept, so the update is an estimate, as in Composer's own optimizers.
    """
    if param.grad is None or "step" not in self.state.get(param, ()):
        return optimizer_metrics
    group, state = self._group_of(param), self._decoded_state(param)
    tensors = {"param": param, "grad": param.grad, "update": _next_update(self, param, group)}
    if moments := [state[key] for key in _MOMENTS if key in state]:
        tensors["moment"] = moments[0]
    optimizer_metrics.update({f"l2_norm/{kind}/{name}": _norm(each) for kind, each in tensors.items()})
    if "lr_scale" in state:
        optimizer_metrics[f"layerwise_lr/{name}"] = _whole(state["lr_scale"]).reshape(()) * group["lr"]
    if "clipped_batches" in state:
        optimizer_metrics[f"clipped_batches/{name}"] = _whole(state["clipped_batches"]).reshape(())
    return optimizer_metrics


def _norms_are_local(self: Optimizer) -> bool:
    """Under FSDP1 each rank sees a slice. A DTensor's norms are already those of the whole."""
    return not any(is_sharded(param) for group in self.param_groups for param in group["params"])


def pre_reduce_metrics(self: Optimizer, optimizer_metrics: Metrics) -> Metrics:
    """Squares the norms, so that the ranks' shares add up."""
    if _norms_are_local(self):
        optimizer_metrics.update({k: v**2 for k, v in optimizer_metrics.items() if k.startswith("l2_norm")})
    return optimizer_metrics


def dist_reduce_metrics(self: Optimizer, optimizer_metrics: Metrics) -> Metrics:
    """Sums the squared norms over all ranks, of which some may lack a key, and takes the roots."""
    if not _norms_are_local(self):
        return optimizer_metrics
    shares = [{key: float(value) for key, value in optimizer_metrics.items() if key.startswith("l2_norm")}]
    if dist.is_available() and dist.is_initialized():
        share, shares = shares[0], shares * dist.get_world_size()
        dist.all_gather_object(shares, share)
    for key in sorted(set().union(*shares)):
        optimizer_metrics[key] = torch.tensor(sum(share.get(key, 0.0) for share in shares) ** 0.5)
    return optimizer_metrics


METHODS = report_per_parameter_metrics, pre_reduce_metrics, dist_reduce_metrics
