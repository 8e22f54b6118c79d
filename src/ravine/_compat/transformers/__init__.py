"""transformers and its Trainer."""
