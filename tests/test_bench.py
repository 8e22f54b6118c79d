"""What `ravine bench` reports, timings aside."""

import json

import pytest
from typer.testing import CliRunner

from ravine._bench.cases import CASES
from ravine._bench.peers import PEERS
from ravine._cli.app import app


def bench(*arguments):
    return CliRunner().invoke(
        app, ["bench", "--model", "tiny", "--seconds", "0", *arguments], env={"COLUMNS": "160"}
    )


def test_every_row_on_the_models_shapes_runs():
    names = [name for name, case in CASES.items() if case.shapes is None]
    rows = {row["case"]: row for row in json.loads(bench("--json", *names).stdout)["rows"]}
    assert list(rows) == names
    assert rows["adamw"]["state_bytes"] == 8 * rows["adamw"]["weights"]
    assert rows["lion-8bit"]["state_bytes"] < 1.1 * rows["lion-8bit"]["weights"]
    timed = {label for row in rows.values() for label in row["peers"]}
    # timm needs torchvision, and Muon's row has shapes of its own.
    assert PEERS.keys() - timed <= {"torch.compile AdamW", "timm Lamb", "emerging-optimizers Muon"}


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
