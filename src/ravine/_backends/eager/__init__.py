"""Runs a kernel as torch operations, a chunk at a time: any device, any strides, fp64 too."""
