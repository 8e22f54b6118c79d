"""The choice of the cases that a sampled test runs by default."""

import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from sampling import covering


def product(test, *sizes):
    return {f"{test}{case}": case for case in itertools.product(*map(range, sizes))}


def chosen(cases):
    return {cases[name] for name in covering(cases)}


@pytest.mark.parametrize("sizes", [(1,), (7,), (3, 3), (29, 6), (2, 29, 2, 2), (5, 1, 4)])
def test_a_product_takes_as_many_cases_as_its_longest_parameter_and_shares_them_evenly(sizes):
    cases = chosen(product("test", *sizes))
    assert len(cases) == max(sizes)
    for size, column in zip(sizes, zip(*cases, strict=True), strict=True):
        counts = Counter(column)
        assert sorted(counts) == list(range(size))
        assert max(counts.values()) - min(counts.values()) <= 1


def test_a_table_keeps_the_rows_that_alone_have_a_value():
    assert covering({"a": (0, 0), "b": (0, 1), "c": (1, 0), "d": (2, 0)}) >= {"b", "c", "d"}


def test_the_choice_depends_on_the_tests_name_and_not_on_the_order():
    cases = product("test", 29, 6)
    assert covering(cases) == covering(dict(reversed(cases.items())))
    assert len(set().union(*(chosen(product(f"test_{n}", 29, 6)) for n in range(20)))) > 0.9 * len(cases)


EXAMPLE = """
import pytest

@pytest.mark.sampled
@pytest.mark.parametrize("rule", ["a", "b", pytest.param("c", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("dtype", "bits"), [("x", 4), ("x", 8), ("y", 4), ("y", 8)])
def test_product(rule, dtype, bits): ...

@pytest.mark.sampled
@pytest.mark.parametrize("dtype, bits", [("x", 4), ("x", 8), ("y", 4), ("y", 8)])
def test_table(dtype, bits): ...

@pytest.mark.parametrize("rule", "ab")
@pytest.mark.parametrize("dtype", "xy")
def test_unmarked(rule, dtype): ...
"""


def test_pytest_runs_the_same_covering_cases_in_every_process(tmp_path):
    (tmp_path / "test_example.py").write_text(EXAMPLE)

    def collected(seed):
        command = [sys.executable, "-m", "pytest", "-p", "conftest", "--co", "-q", "-m", "not exhaustive"]
        own = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        environment = os.environ | own | {"PYTHONHASHSEED": seed}
        output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        return [line.split("::")[1] for line in output.splitlines() if "::" in line]

    names = collected("1")
    assert names == collected("2")
    tests = Counter(name.partition("[")[0] for name in names)
    assert tests == {"test_product": 4, "test_table": 2, "test_unmarked": 4}
    assert {name[-6:-3] for name in names[:4]} == {"x-4", "x-8", "y-4", "y-8"}
    assert {name[-2] for name in names[:4]} == {"a", "b"}
