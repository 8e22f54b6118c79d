"""Stands in for a CUDA graph on other devices: it records the device's work, and replays only that."""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Graph(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.calls, self.is_capturing = device, [], False

    @contextlib.contextmanager
    def capture(self):
        module = getattr(torch, self.device.type)
        with mock.patch.object(module, "is_current_stream_capturing", return_value=True, create=True), self:
            self.is_capturing = True
            yield
            self.is_capturing = False

    def replay(self):
        with torch.no_grad():
            for call in self.calls:
                call()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = {each.device for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        if function.is_view or self.device not in devices | {kwargs.get("device")}:
            return function(*args, **kwargs)
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("The host cannot read a value while its work is being captured.")

        def as_captured(tensor):  # A number from the host is part of the launch.
            return tensor.clone() if tensor.device != self.device and not tensor.ndim else tensor

        args, kwargs = tree_map_only(torch.Tensor, as_captured, (args, kwargs))
        call = partial(function, *args, **kwargs)
        if function._schema.is_mutable:
            self.calls.append(call)
            return kwargs.get("out", args[0]) if function._schema.returns else None
        result = call()
        self.calls.append(lambda: result.copy_(call()))
        return result.fill_(77)  # Nothing has been worked out yet.
