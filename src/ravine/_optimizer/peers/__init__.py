"""Other packages' checkpoints, in and out. `table.py` lists them."""
