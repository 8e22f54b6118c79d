"""Watches a training run and says what is wrong with it."""
