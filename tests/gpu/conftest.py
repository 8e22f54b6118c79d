import pytest

from ravine._backends import select


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's interpreter, with a back end that has not yet tried or built anything."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    select._load.cache_clear()
    yield
    select._load.cache_clear()
