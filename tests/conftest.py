import os
import sys
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings
from sampling import covering, values_of

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # No test downloads, and bitsandbytes would try to.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The cases of a `sampled` test that are not needed to meet each value once become exhaustive."""
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("exhaustive"):
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        chosen = covering({item.name: values_of(item) for item in cases})
        for item in cases:
            if item.name not in chosen:
                item.add_marker(pytest.mark.exhaustive)


@pytest.fixture
def threads():
    """Sets torch's thread count for the length of a test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
