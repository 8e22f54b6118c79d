"""Turns a rule into stages of kernels, and runs them over all of an optimizer's tensors."""
