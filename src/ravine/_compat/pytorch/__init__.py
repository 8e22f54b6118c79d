"""torch's optimizers, and its wrappers around an optimizer or a model."""
