"""Every private name of torch's that ravine uses. When a new version of torch moves one, look here."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial, wraps
from operator import attrgetter
from typing import Any
from weakref import proxy

import torch
from torch import Tensor
from torch._compile import _disable_dynamo as disable_dynamo
from torch._subclasses.fake_tensor import is_fake
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "DispatchMode",
    "disable_dynamo",
    "is_fake",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "without_dispatch_modes",
]

at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
no_torch_function: Any = torch._C._disabled_torch_function_impl
foreach_norm, foreach_copy = torch._foreach_norm, torch._foreach_copy_
flatten: Any = torch._utils._flatten_dense_tensors
unflatten: Any = torch._utils._unflatten_dense_tensors
negated_view, lazy_clone = torch._neg_view, torch._lazy_clone
wrapper_tensor: Any = Tensor._make_wrapper_subclass
set_data: Any = vars(torch._C.TensorBase)["data"].__set__
schema_of = attrgetter("_schema")
sparse_indices, sparse_values = Tensor._indices, Tensor._values
has_storage = torch._C._has_storage
keep_gpu_busy: Any = torch.cuda._sleep
address_of, local_part, placements = map(attrgetter, ("_cdata", "_local_tensor", "_spec.placements"))
TENSOR_OBJECT_BYTES = torch._C.TensorBase.__basicsize__
_MODES = torch._C._TorchDispatchModeKey
_TRACING_MODES = list(_MODES.__members__.values())


def has_plain_class(tensor: Tensor) -> bool:
    """Whether its class leaves torch's functions as they are, as Parameter and most of its subclasses do."""
    cls = type(tensor)
    is_plain = (
        cls.__torch_function__ is no_torch_function and cls.__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    return cls is Tensor or is_plain


def is_flattened(param: Tensor) -> bool:
    """FSDP1 shows each rank a flat slice of such a parameter."""
    return hasattr(param, "_fsdp_flattened")


def is_traced() -> bool:
    """Whether torch's operations are now only pretended or recorded, which a kernel would not notice."""
    return bool(torch._C._len_torch_dispatch_stack()) and any(
        map(torch._C._get_dispatch_mode, _TRACING_MODES)
    )


def is_recorded() -> bool:
    return torch._C._get_dispatch_mode(_MODES.PROXY) is not None


def _is_step_observed(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.compiler.is_compiling()
        or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
    )


def hooked_when_observed(step: Callable[..., Any]) -> Callable[..., Any]:
    """Skips torch's wrapper around `step` while nothing observes the step: it doubles a small one."""
    hooked = Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (hooked if _is_step_observed(self) else step)(self, *args, **kwargs)

    return wrapper


def version_of(tensor: Tensor) -> int:
    return tensor._version


def dispatch_keys(tensor: Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def cuda_stream(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index))


def dtensor(part: Tensor, mesh: Any, placements: tuple[Any, ...], shape: Sequence[int]) -> Tensor:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    whole = torch.empty(tuple(shape), device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), part.dtype)
    return DTensor(part, DTensorSpec(mesh, placements, meta), requires_grad=False)


def nested_dicts() -> Any:
    """How distributed checkpoint gives each entry of a state dict one key."""
    return importlib.import_module("torch.distributed.checkpoint._nested_dict")


def averaged_parameters(ddp: Any) -> list[Tensor]:
    return list(getattr(ddp, "_module_parameters", ()))


def averages_every_step(ddp: Any) -> bool:
    """Not after `no_sync`, within `join`, or with a hook for local SGD."""
    is_local = any("local" in getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks)
    return bool(ddp.require_forward_param_sync and not ddp._join_config.enable and not is_local)


def zero_partition(zero: Any) -> tuple[dict[Any, Any], Callable[[Tensor], int]]:
    """Of a ZeroRedundancyOptimizer: its process group with its device, and each parameter's number."""
    groups, owner = {zero.process_group: zero._default_device} if zero.world_size > 1 else {}, proxy(zero)
    return groups, lambda param: owner._param_to_index[param]


def is_hook_table(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def rewrap_step(optimizer: Any) -> None:
    """After a change of class: hooks go around the new `step`, and a scheduler's wrapper of the old
    one goes."""
    optimizer._patch_step_function()
    if getattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched", False):
        optimizer.step = partial(type(optimizer).step, proxy(optimizer))
        optimizer.step._wrapped_by_lr_sched = True
