import pytest
import torch

from ravine._backends import select


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's interpreter, with a back end that has not yet tried or built anything."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    select._load.cache_clear()
    yield
    select._load.cache_clear()


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", torch.cuda.current_device())
