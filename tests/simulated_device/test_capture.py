"""`capturable=True`, with a stand-in for CUDA graphs. `make gpu-check` uses real ones."""

import contextlib

import pytest
import torch
from graphs import Graph
from marks import each_pairing
from replays import assert_replays_equal_steps
from simulation import LIKE_CUDA
from table import NOT_CAPTURABLE, RULES, assert_equal, assert_follows, on, params_of, train, weights

import ravine


def capture(function):
    graph = Graph(LIKE_CUDA)
    with graph.capture():
        function()
    return graph.replay


@pytest.mark.sampled
@each_pairing(1)
def test_replays_have_the_counts_lr_and_noise_of_ordinary_steps(name, storage):
    refused = pytest.raises(ValueError, match="capturable=True is not supported")
    with refused if name in NOT_CAPTURABLE else contextlib.nullcontext():
        assert_replays_equal_steps(LIKE_CUDA, name, storage, capture)


@pytest.mark.parametrize("name", [name for name in RULES if name not in NOT_CAPTURABLE])
def test_capturable_steps_are_the_usual_ones(name):
    rule, shapes = RULES[name], [(64, 96), (37,)]
    actual, expected = (
        train(rule.build(on(LIKE_CUDA, shapes), capturable=flag), 3) for flag in (True, False)
    )
    assert_follows(actual, expected, weights(shapes), 1e-6)


@pytest.mark.parametrize(
    ("options", "steps", "message"),
    [
        ({}, 1, "counts steps on the host"),
        ({"capturable": True}, 0, "take an ordinary step"),
        ({"capturable": True, "lr": torch.tensor(1e-3)}, 1, "cannot read lr from another device"),
    ],
)
def test_a_step_that_would_replay_wrongly_is_refused(options, steps, message):
    optimizer = ravine.AdamW(on(LIKE_CUDA), **options)
    for param in train(optimizer, steps):
        param.grad = torch.ones_like(param)
    before = [param.detach().clone() for param in params_of(optimizer)]
    with pytest.raises((RuntimeError, ValueError), match=message):
        capture(optimizer.step)
    assert_equal(params_of(optimizer), before)
    assert all(int(state["step"]) == steps for state in optimizer.state.values())


def test_loading_a_checkpoint_says_that_the_graph_is_out_of_date():
    optimizer = ravine.AdamW(on(LIKE_CUDA), capturable=True)
    train(optimizer, 1)
    capture(optimizer.step)
    with pytest.warns(RuntimeWarning, match="capture it again"):
        optimizer.load_state_dict(optimizer.state_dict())
