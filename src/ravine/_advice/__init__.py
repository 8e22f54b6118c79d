"""Advice on settings: translating them between rules, checking them, and diagnosing a run."""
