"""A small real training task, and the runs that compare optimizers on it."""
