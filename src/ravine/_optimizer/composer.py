"""The three methods that Composer's OptimizerMonitor looks for on an optimizer."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ravine._engine.named import stored
from ravine._optimizer.steps import SteppingOptimizer

Metrics = dict[str, Any]

_MOMENTS = ("exp_avg", "momentum_buffer")


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def _whole(scalar: Any) -> Tensor:
    return cast(Tensor, scalar.full_tensor() if _is_sharded(scalar) else scalar)


def _norm(tensor: Tensor) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return _whole(torch.linalg.vector_norm(tensor, dtype=wide))


class MonitorMetrics(SteppingOptimizer):
    def _next_update(self, param: Tensor, group: dict[str, Any]) -> Tensor:
        """What one more step with this gradient would add to the parameter, found by taking it on a copy."""
        copy = param.detach().clone()
        copy.grad_dtype = None
        copy.grad = param.grad
        state = {
            key: each.clone() if isinstance(each, Tensor) else each
            for key, each in stored(self.state[param]).items()
        }
        self._alone(self.defaults, self._plain(group), copy, state)._step_all()
        return copy.sub_(param)

    @torch.no_grad()
    def report_per_parameter_metrics(self, param: Tensor, name: str, optimizer_metrics: Metrics) -> Metrics:
        """Adds the L2 norms of a parameter, its gradient, its momentum and its update, and changes nothing.

        No old weights are kept, so the update is an estimate, as in Composer's own optimizers.
        """
        if param.grad is None or "step" not in self.state.get(param, ()):
            return optimizer_metrics
        group, state = self.param_groups[self._place(param)[0]], self._decoded_state(param)
        tensors = {"param": param, "grad": param.grad, "update": self._next_update(param, group)}
        if moments := [state[key] for key in _MOMENTS if key in state]:
            tensors["moment"] = moments[0]
        optimizer_metrics.update({f"l2_norm/{kind}/{name}": _norm(each) for kind, each in tensors.items()})
        if "lr_scale" in state:
            optimizer_metrics[f"layerwise_lr/{name}"] = _whole(state["lr_scale"]).reshape(()) * group["lr"]
        if "clipped_batches" in state:
            optimizer_metrics[f"clipped_batches/{name}"] = _whole(state["clipped_batches"]).reshape(())
        return optimizer_metrics

    def _norms_are_local(self) -> bool:
        """Under FSDP1 each rank sees a slice. A DTensor's norms are already those of the whole."""
        return not any(_is_sharded(param) for group in self.param_groups for param in group["params"])

    def pre_reduce_metrics(self, optimizer_metrics: Metrics) -> Metrics:
        """Squares the norms, so that the ranks' shares add up."""
        if self._norms_are_local():
            optimizer_metrics.update(
                {k: v**2 for k, v in optimizer_metrics.items() if k.startswith("l2_norm")}
            )
        return optimizer_metrics

    def dist_reduce_metrics(self, optimizer_metrics: Metrics) -> Metrics:
        """Sums the squared norms over all ranks, of which some may lack a key, and takes the roots."""
        if not self._norms_are_local():
            return optimizer_metrics
        shares = [
            {key: float(value) for key, value in optimizer_metrics.items() if key.startswith("l2_norm")}
        ]
        if dist.is_available() and dist.is_initialized():
            own, shares = shares[0], shares * dist.get_world_size()
            dist.all_gather_object(shares, own)
        for key in sorted(set().union(*shares)):
            optimizer_metrics[key] = torch.tensor(sum(share.get(key, 0.0) for share in shares) ** 0.5)
        return optimizer_metrics
