"""The GPU back end: kernels printed as Triton source."""
