"""`ravine run` puts this folder on PYTHONPATH, so that each Python that the command starts imports it."""
