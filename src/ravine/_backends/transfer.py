"""Copies from the host, which on CUDA and ROCm do not wait for the device."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of a CPU tensor on the device. The original may change at once."""
    if device.type == "cuda":
        # torch's pinned allocator holds a block back until the copies from it have ended.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)
    # On MPS, a non-blocking copy can read its source after that has been freed.
    return tensor.to(device, copy=True)
