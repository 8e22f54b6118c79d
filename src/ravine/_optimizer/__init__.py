"""PyTorch's optimizer contract: options, state, saving and loading."""
