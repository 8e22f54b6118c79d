"""Hooks for other frameworks. None of them is imported until it is used."""
