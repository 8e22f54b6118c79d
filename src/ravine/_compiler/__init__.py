"""Traces a rule and its storage formats into expressions, and splits those into kernels."""
