"""Watches a training run and says what is wrong with it."""

from ravine._advice.doctor.doctor import Doctor

__all__ = ["Doctor"]
