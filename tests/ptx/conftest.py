import contextlib

import pytest

from ptx import library
from ptx.emulator import Emulator


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if reason := library.missing():
        pytest.skip(reason)
    with contextlib.closing(Emulator(tmp_path_factory.mktemp("ptx"))) as own:
        yield own
