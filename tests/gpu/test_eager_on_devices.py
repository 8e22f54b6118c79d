"""What MPS needs of the eager back end, shown on meta tensors: reading one of those raises."""

import numpy as np
import pytest
import torch
from marks import each_pairing
from table import RULES, STORAGES, train, weights
from torch.utils._python_dispatch import TorchDispatchMode

from ravine._backends.eager import backend as eager
from ravine._backends.interface import Tensors
from ravine._engine.layout import torch_dtype


class Temporaries(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes, self.largest = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta and not function.is_view:
            self.dtypes.add(result.dtype)
            self.largest = max(self.largest, result.numel())
        return result


@each_pairing(1)
def test_no_fp64_no_synchronisation_and_temporaries_of_a_chunk(name, storage, monkeypatch):
    monkeypatch.setattr(eager, "_DEVICE_CHUNK", 1 << 14)
    dtype, formats = STORAGES[storage]
    param = torch.empty(256, 128, dtype=dtype, device="meta", requires_grad=True)
    optimizer = RULES[name].build([param], max_grad_norm=1.0, **formats)
    layout, seen = optimizer._layout(param, optimizer.param_groups[0]), Temporaries()
    for stage in layout.program.stages:
        tensors = [
            param.new_empty(layout.array_shape(a, layout.shape), dtype=torch_dtype(a)) for a in stage.arrays
        ]
        launch = eager.EAGER.bind(stage.kernel, {0: layout.grid(stage.space)}, param.device)
        with seen:
            launch(
                [Tensors([each], np.zeros(1, np.int64)) for each in tensors], np.ones((len(stage.scalars), 1))
            )
    assert torch.float32 in seen.dtypes
    assert torch.float64 not in seen.dtypes
    assert seen.largest == 1 << 14


def test_a_step_under_cuda_graph_capture_is_refused(monkeypatch):
    """tests/gpu/test_on_a_gpu.py captures for real."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    optimizer = RULES["Lion"].build([torch.zeros(3, requires_grad=True)])
    with pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer._step_all()


@each_pairing(1)
def test_the_devices_path_gives_the_cpus_bits(name, storage, monkeypatch):
    dtype, formats = STORAGES[storage]

    def trained():
        return train(RULES[name].build(weights([(64, 64), (5,)], dtype), backend="eager", **formats), 3)

    on_a_cpu, steps = trained(), eager._steps
    monkeypatch.setattr(eager, "_steps", lambda kernel, reuses_memory: steps(kernel, False))
    torch.testing.assert_close(trained(), on_a_cpu, rtol=0, atol=0)
