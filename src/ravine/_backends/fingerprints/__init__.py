"""Tells, at a small cost for each tensor, whether it is still what a kernel's table takes it for."""
