"""Runs a test for each entry of the table."""

import pytest
from table import BACKENDS, FORMATS, RULES, STORAGES

each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
each_format = pytest.mark.parametrize("state_format", FORMATS)
each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_storage = pytest.mark.parametrize(("dtype", "storage"), STORAGES.values(), ids=STORAGES)


def each_pairing(usual):
    """Every rule in every storage, for slow tests. Each rule has `usual` of them; the rest are exhaustive."""
    cases = [
        pytest.param(
            name,
            storage,
            marks=() if (column - row) % len(STORAGES) in (0, 3)[:usual] else pytest.mark.exhaustive,
        )
        for row, name in enumerate(RULES)
        for column, storage in enumerate(STORAGES)
    ]
    return pytest.mark.parametrize(("name", "storage"), cases)
