"""Back ends run kernels. They know nothing of rules, formats or optimizers."""
