"""Other packages' checkpoints, in and out. `_compat` and the rules describe them."""
