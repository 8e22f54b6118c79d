"""Numbers from the host and from the device, in one table."""

import pytest
import torch
from graphs import Graph

from ravine._backends.tables import Tables
from ravine._backends.tiles import cut
from ravine._compiler.kernel import Grid, Kernel

pytest.importorskip("triton")
from ravine._backends.triton.launch import TableRun

CPU = torch.device("cpu")


@pytest.fixture
def launch():
    """Takes a scalar, and gives the table that a kernel would read it from."""
    grids, seen = [Grid(1, 1, 8)], []
    tables = Tables(Kernel((), ("float",), ()), grids, cut(grids, 8, 8, set()).tiles)
    run = TableRun(lambda *arguments: seen.append(arguments[3]), tables, CPU)

    def launch(value):
        run(0, 1, tables.fill(0, 1, [value]))
        return seen.pop().view(torch.float32)

    return launch


def test_a_number_on_the_device_does_not_outlast_its_launch(launch):
    assert [launch(value).item() for value in (0.25, torch.tensor(0.5), 0.25)] == [0.25, 0.5, 0.25]


def test_a_replay_reads_the_device_anew_and_leaves_other_launches_alone(launch):
    lr, graph = torch.tensor(0.5), Graph(CPU)
    launch(0.25)
    with graph.capture():
        captured = launch(lr)
    lr.fill_(2.0)
    graph.replay()
    assert (captured.item(), launch(0.25).item()) == (2.0, 0.25)
