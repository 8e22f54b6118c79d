"""What it takes to run inside each trainer. None is imported or patched until that is asked for."""
