"""Matches users' regular expressions against names, in a bounded time."""

import math
import re
import time
from collections.abc import Collection, Iterable

_LONGEST = 10_000  # in characters, and in its counts such as {3} multiplied together
_SECONDS, _SECONDS_A_NAME = 0.5, 2e-5


def check_pattern(pattern: str) -> str:
    """Raises `re.error` if it is no regular expression."""
    counts = (max(int(count), 1) for count in re.findall(r"\{(\d{1,9})", pattern))
    if len(pattern) > _LONGEST or math.prod(counts) > _LONGEST:
        raise ValueError(f"The pattern {pattern!r} is over {_LONGEST:,} characters written out. Shorten it.")
    return re.compile(pattern).pattern


def first_matches(patterns: Iterable[str], names: Collection[str], how: str = "search") -> dict[str, int]:
    """For each name that a pattern matches, the place of the first that does."""
    import regex  # Unlike `re`, it can give up.

    found: dict[str, int] = {}
    deadline = time.process_time() + _SECONDS
    for index, pattern in enumerate(patterns):
        matches = getattr(regex.compile(check_pattern(pattern)), how)
        for name in names:
            deadline += _SECONDS_A_NAME
            try:
                if name not in found and matches(name, timeout=max(deadline - time.process_time(), 0)):
                    found[name] = index
            except TimeoutError:
                raise ValueError(
                    f"The pattern {pattern!r} takes too long to match against {name!r}. Remove any repeat "
                    r"inside another: write \w+ in place of (\w+_?)+."
                ) from None
    return found
