"""Chooses the cases of a test marked `sampled` that run by default."""

import hashlib
from collections import Counter


def covering(cases):
    """The names of a few cases that between them have every value of every parameter.

    `cases` maps a name to one value for each parameter. Of a full product, as many are chosen as the longest
    parameter has values, which is the least possible. A hash of the names breaks ties, so each test pairs its
    values in another way, and in the same way on every run.
    """
    left = {
        name: list(enumerate(cases[name]))
        for name in sorted(cases, key=lambda name: hashlib.sha256(name.encode()).digest())
    }
    chosen, uses = set(), Counter()

    def cost(name):
        counts = [uses[value] for value in left[name]]
        return -counts.count(0), sum(counts)  # The second shares the cases out among a short list's values.

    while left := {name: values for name, values in left.items() if not all(map(uses.get, values))}:
        chosen.add(best := min(left, key=cost))
        uses.update(left[best])
    return chosen


def values_of(item):
    """One for each `parametrize`, so that a row such as a dtype with its options stays whole. A test with a
    single table has one for each column."""
    params = item.callspec.params
    tables = [mark.args[0] for mark in item.iter_markers("parametrize")]
    groups = [names.replace(",", " ").split() if isinstance(names, str) else names for names in tables]
    groups = groups if len(groups) > 1 else []
    groups += [[name] for name in params if not any(name in group for group in groups)]
    return [repr([params[name] for name in group]) for group in groups]
