import os
import sys
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # No test downloads, and bitsandbytes would try to.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `sampled(n)`, every nth case runs by default. Each test starts at another one."""
    counts = Counter()
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("exhaustive"):
            counts[item.function] += 1
            if (counts[item.function] + len(item.originalname)) % marker.args[0]:
                item.add_marker(pytest.mark.exhaustive)


@pytest.fixture
def threads():
    """Sets torch's thread count for the length of a test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
