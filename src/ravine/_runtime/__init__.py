"""Keeps the state, and runs a rule's kernels over the tensors that it is given."""
