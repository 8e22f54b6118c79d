"""A second device, whose tensors lie in CPU memory but follow a GPU's rules.

Registering it cannot be undone and makes it torch's accelerator, so these tests have their own process.
"""

import itertools
import weakref
from collections import Counter

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten


class Module(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("sim", Module())
LIKE_MPS, LIKE_CUDA = torch.device("sim", 0), torch.device("sim", 1)  # without fp64, and with it
# Launches, times that the host waits for a result, blocking uploads, and the most elements in a new tensor.
events = Counter()
_handles, _next_handle = weakref.WeakKeyDictionary(), itertools.count(1 << 32, 256)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, device):
        if inner.dtype == torch.float64 and device == LIKE_MPS:
            raise TypeError("This device has no float64.")
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=device
        )
        self.inner = inner
        return self

    def __repr__(self):
        return f"{self.inner} on {self.device}"

    def data_ptr(self):
        """As on MPS: a buffer's handle plus an offset. Handles lie closer together than buffers are long."""
        handle = _handles.setdefault(self.inner.untyped_storage(), next(_next_handle))
        return handle + self.storage_offset() * self.itemsize

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        source = next(each.device for each in tensors if isinstance(each, cls))
        target = kwargs.pop("device", None) or (args[0].device if function is aten.copy_.default else source)
        if function in (aten.copy_.default, aten._to_copy.default):
            if not (kwargs.get("non_blocking") or args[2:] == (True,)):
                events["waits"] += target.type == "cpu"
                events["blocking uploads"] += tensors[-1].is_cpu
        elif any(each.device != source and (each.ndim or not each.is_cpu) for each in tensors):
            raise RuntimeError(f"{function} expects all tensors on one device.")
        events["waits"] += function in (aten._local_scalar_dense.default, aten.nonzero.default)
        events["launches"] += not function.is_view and "empty" not in function.__name__

        inner_args, inner_kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs))
        if function in (aten.add.Tensor, aten.sub.Tensor) and "alpha" in kwargs:
            # Rounds the product, so that results can be compared with the CPU's bit for bit.
            inner_args = inner_args[0], inner_args[1] * inner_kwargs.pop("alpha")
        result = function(*inner_args, **inner_kwargs)
        if function is aten.sqrt.default:  # torch's CPU root may be off in the last bit.
            result = inner_args[0].double().sqrt().to(result.dtype)
        if target.type == "cpu":
            return args[0] if function is aten.copy_.default else result
        is_new = not function.is_view and not function._schema.is_mutable
        wrapped = tree_map(lambda each: _wrapped(each, target, is_new), result)
        return wrapped if wrapped is None else return_and_correct_aliasing(function, args, kwargs, wrapped)


def _wrapped(value, device, is_new=True):
    if not isinstance(value, torch.Tensor):
        return value
    events["largest"] = max(events["largest"], value.numel() * is_new)
    return OnDevice(value, torch.device("sim", device.index or 0))


def _register_factory(function):
    def on_device(*args, device, **kwargs):
        made = function(*args, device="cpu", **kwargs)
        return _wrapped(made.fill_(77) if "empty" in function.__name__ else made, device)

    _library.impl(function, on_device, "PrivateUse1")


_library = torch.library.Library("aten", "IMPL")
for _factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
    _register_factory(_factory)
