"""`ravine convert`: rewrites a saved optimizer for another package or state format."""
