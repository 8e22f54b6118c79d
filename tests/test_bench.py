"""What `ravine bench` reports, timings aside."""

import json
import math

import pytest
import torch
from typer.testing import CliRunner

from ravine._bench.cases import CASES, all_cases
from ravine._bench.peers import PEERS
from ravine._bench.shapes import SHAPES, workload
from ravine._cli.app import app


def bench(*arguments):
    return CliRunner().invoke(
        app, ["bench", "--model", "tiny", "--seconds", "0", *arguments], env={"COLUMNS": "160"}
    )


def test_every_row_on_the_models_shapes_runs():
    names = [*(name for name, case in CASES.items() if case.shapes is None), "prodigy-8bit"]
    rows = {row["case"]: row for row in json.loads(bench("--json", *names).stdout)["rows"]}
    assert list(rows) == names
    assert rows["adamw"]["state_bytes"] == 8 * rows["adamw"]["weights"]
    assert rows["lion-8bit"]["state_bytes"] < 1.1 * rows["lion-8bit"]["weights"]
    timed = {label for row in rows.values() for label in row["peers"]}
    # timm needs torchvision, and Muon's row has shapes of its own.
    assert PEERS.keys() - timed <= {"torch.compile AdamW", "timm Lamb", *CASES["muon"].peers}


def test_muon_is_timed_beside_torchs(monkeypatch):
    monkeypatch.setitem(SHAPES, "hidden", [(32, 64)])
    (row,) = json.loads(bench("--json", "muon").stdout)["rows"]
    assert "torch Muon" in row["peers"]


def size(shapes):
    return sum(map(math.prod, shapes))


def test_the_shapes_are_what_their_names_say():
    assert size(SHAPES["llama"]) == pytest.approx(100e6, rel=0.05)
    assert all(side % 16 for shape in SHAPES["ragged"] for side in shape)
    conv = SHAPES["conv"]
    assert 20e6 < size(conv) < 30e6
    for kernel in ((3, 3), (1, 1)):
        assert size(shape for shape in conv if shape[2:] == kernel and shape[1] > 1) > size(conv) / 3
    assert any(shape[1:] == (1, 3, 3) for shape in conv)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["the baseline's", "ours"])
def test_weights_and_gradients_are_channels_last_as_a_modules_are(dtype, monkeypatch):
    shapes = [(8, 4, 3, 3), (16, 8, 1, 1), (8, 1, 3, 3), (8,)]
    monkeypatch.setitem(SHAPES, "conv, channels_last", shapes)
    expected = torch.nn.ParameterList(map(torch.empty, shapes)).to(memory_format=torch.channels_last)
    params = workload("conv, channels_last", dtype, torch.device("cpu")).params
    assert [(p.stride(), p.grad.stride()) for p in params] == [(p.stride(), p.stride()) for p in expected]


@pytest.mark.parametrize("shapes", ["llama", "conv", "conv, channels_last", "ragged"])
def test_every_row_on_other_models_shapes_runs(shapes, monkeypatch):
    small = [(64, 32, 3, 3), (128, 64, 1, 1), (64, 1, 3, 3)] if "conv" in shapes else [(64, 96)]
    monkeypatch.setitem(SHAPES, shapes, small)
    names = [name for name, case in all_cases().items() if case.shapes == shapes]
    rows = json.loads(bench("--json", *names).stdout)["rows"]
    assert [(row["case"], row["weights"]) for row in rows] == [(name, size(small)) for name in names]
    state = {row["case"].partition(f"-{shapes[:4]}")[0]: row["state_bytes"] / row["weights"] for row in rows}
    assert state.get("adamw-4bit", 0) < state["adamw-8bit"] <= 4


def test_the_table_names_rows_and_peers():
    output = bench("lion", "adamw-host", "adamw-in-a-loop").stdout
    assert all(text in output for text in ("lion-pytorch", "µs/tensor", "adamw-in-a-loop", "GB/s"))


@pytest.mark.exhaustive
def test_sharded_rows_count_their_collectives():
    rows = json.loads(bench("--ranks", "2", "--json", "adamw", "lamb").stdout)["rows"]
    assert [(row["case"], row["all_reduces"]) for row in rows] == [("adamw", 1), ("lamb", 2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["loin"], "'lion'"), (["--device", "abacus"], "abacus"), (["--ranks", "2", "sgd"], "no sharded row")],
)
def test_bad_arguments_are_named(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 2
    assert message in result.output
