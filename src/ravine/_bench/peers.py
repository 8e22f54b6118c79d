"""The other packages' optimizers, by the labels that the benchmark prints."""

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Peer(NamedTuple):
    module: str
    name: str
    options: tuple[tuple[str, Any], ...] = ()
    compiled: bool = False

    def build(self, params: Sequence[torch.Tensor]) -> torch.optim.Optimizer | None:
        """None if the package is not installed."""
        os.environ.setdefault("HF_HUB_OFFLINE", "1")  # bitsandbytes would look for kernels on the Hub
        try:
            cls = getattr(importlib.import_module(self.module), self.name)
        except ImportError:
            return None
        # optimi would pick Triton on a CPU too, and fail.
        on_a_cpu = {"triton": False} if self.module == "optimi" and params[0].is_cpu else {}
        with contextlib.redirect_stdout(sys.stderr):  # Some print, which would spoil --json.
            optimizer: Any = cls(params, **dict(self.options), **on_a_cpu)
        getattr(optimizer, "train", lambda: None)()
        if self.compiled:
            optimizer.step = torch.compile(optimizer.step)
        return optimizer  # type: ignore[no-any-return]

    def fault(self, like: torch.Tensor) -> str | None:
        """Why it cannot step such a tensor: not every peer has a kernel for every device and version."""
        param = torch.nn.Parameter(like.new_ones(64, 64))
        param.grad = torch.ones_like(param)
        try:
            if optimizer := self._replace(compiled=False).build([param]):
                optimizer.step()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None


_FUSED, _SMALL_LR = (("fused", True),), (("lr", 1e-4),)
BASELINE = Peer("torch.optim", "AdamW", _FUSED)
SPARSE_BASELINE = Peer("torch.optim", "SparseAdam")
PEERS = {
    "torch fused AdamW": BASELINE,
    "torch foreach AdamW": Peer("torch.optim", "AdamW", (("foreach", True),)),
    "torch.compile AdamW": Peer("torch.optim", "AdamW", (("foreach", True),), compiled=True),
    "torch fused SGD": Peer("torch.optim", "SGD", (*_FUSED, ("momentum", 0.9))),
    "torch fused Adagrad": Peer("torch.optim", "Adagrad", _FUSED),
    "lion-pytorch": Peer("lion_pytorch", "Lion"),
    "optimi Lion": Peer("optimi", "Lion", _SMALL_LR),
    "timm Lamb": Peer("timm.optim", "Lamb", (("max_grad_norm", None),)),
    "torch-optimizer Lamb": Peer("torch_optimizer", "Lamb"),
    "prodigyopt": Peer("prodigyopt", "Prodigy"),
    "transformers Adafactor": Peer("transformers.optimization", "Adafactor"),
    "torch Adafactor": Peer("torch.optim", "Adafactor"),
    "torch Muon": Peer("torch.optim", "Muon"),
    "emerging-optimizers Muon": Peer(
        "emerging_optimizers.orthogonalized_optimizers", "Muon", (("fp32_matmul_prec", "highest"),)
    ),
    "dadaptation Adam": Peer("dadaptation", "DAdaptAdam"),
    "dadaptation Lion": Peer("dadaptation", "DAdaptLion"),
    "schedulefree": Peer("schedulefree", "AdamWScheduleFree"),
    "bitsandbytes AdEMAMix": Peer("bitsandbytes.optim", "AdEMAMix"),
    "bitsandbytes AdamW8bit": Peer("bitsandbytes.optim", "AdamW8bit"),
    "bitsandbytes Lion8bit": Peer("bitsandbytes.optim", "Lion8bit"),
}


def peer_named(label: str) -> Peer:
    """Any other label is a class's path."""
    module, _, name = label.rpartition(".")
    return PEERS.get(label) or Peer(module, name, _SMALL_LR if module in ("optimi", "came_pytorch") else ())
