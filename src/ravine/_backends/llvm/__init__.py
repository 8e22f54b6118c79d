"""The CPU back end: kernels printed as LLVM IR with explicit vectors and compiled by llvmlite."""
