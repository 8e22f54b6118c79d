"""The notation in which rules and storage formats are written, and the kernels made from it."""
