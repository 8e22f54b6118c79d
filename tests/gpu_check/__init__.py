"""`make gpu-check`: all that a short visit to a GPU should tell. It needs only torch, Triton and NumPy."""
