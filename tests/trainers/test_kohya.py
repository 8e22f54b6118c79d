"""Being built by kohya's own `get_optimizer`, without `ravine run`.

Run it in kohya's environment, with the path of its checkout: make test-kohya KOHYA=... PYTHON=...
"""

import argparse
import importlib
import os
import sys

import pytest
import schedulefree
import transformers
from table import assert_follows, params_of, train, weights


@pytest.fixture(scope="module")
def kohya():
    sys.path.insert(0, os.environ["KOHYA"])
    return importlib.import_module("library.train_util")


def built(kohya, name, *options):
    kohya.add_optimizer_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(
        ["--optimizer_type", name, "--learning_rate", "2e-3", "--optimizer_args", *options]
    )
    return kohya.get_optimizer(args, [{"params": weights()}])[2], args


def test_adafactor_takes_the_learning_rate_as_trainers_mean_it(kohya):
    ours, _ = built(kohya, "ravine.Adafactor")
    theirs = transformers.Adafactor(weights(), lr=2e-3, relative_step=False, scale_parameter=False)
    assert_follows(train(ours, 5), train(theirs, 5), weights(), 1e-4)


@pytest.mark.parametrize("name", ["ravine.ScheduleFreeAdamW", "ravine.schedule_free_adamw"])
def test_kohya_switches_a_schedule_free_optimizer_to_its_average(kohya, name):
    runs = [built(kohya, each, "r=0.5") for each in (name, "AdamWScheduleFree")]
    assert isinstance(runs[1][0], schedulefree.AdamWScheduleFree)
    for optimizer, args in runs:
        to_training, to_average = kohya.get_optimizer_train_eval_fn(optimizer, args)
        to_training()
        train(optimizer, 5)
        to_average()
    assert_follows(*(params_of(optimizer) for optimizer, _ in runs), weights(), 1e-4)
