import pytest
from ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """Sets of processes, by their number."""
    sets = {count: Ranks(count) for count in (1, 2, 3, 4)}
    yield sets
    for each in sets.values():
        each.kill()
