"""Runs another package's optimizer on ravine's kernels, by tracing its step on stand-in tensors."""
