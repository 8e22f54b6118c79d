"""Fused PyTorch optimizers at any state precision."""

__all__: list[str] = []
