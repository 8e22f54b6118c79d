"""A sparse gradient steps only its rows."""

import pytest
import torch
from marks import each_backend
from table import assert_equal, assert_follows, gradient, through_a_file, weights

import ravine

SHAPES = [(3000, 32), (500, 7), (40,)]
OPTIONS = {
    "SparseAdam": {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "maximize": True},
    "Adagrad": {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.01},
    "SGD": {"lr": 0.1},
}


def stepped(optimizer, steps, is_by_element=False):
    """With a varying number of rows, some of them twice."""
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for index, param in enumerate(params):
            rows = torch.randint(
                len(param) // 2, (1, 10 + 70 * (step % 4)), generator=torch.Generator().manual_seed(step)
            )
            param.grad = torch.sparse_coo_tensor(
                rows,
                gradient((rows.shape[1], *param.shape[1:]), step, index),
                param.shape,
                check_invariants=True,
            )
            param.grad = param.grad.to_dense().relu().to_sparse() if is_by_element else param.grad
        optimizer.step()
    return params


@each_backend
@pytest.mark.parametrize("is_by_element", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_steps_and_checkpoints_are_torchs(name, is_by_element, backend):
    ours = getattr(ravine, name)(weights(SHAPES), **OPTIONS[name], backend=backend)
    theirs = getattr(torch.optim, name)(weights(SHAPES), **OPTIONS[name])
    for steps in (range(6), range(6, 10)):
        assert_follows(
            *(stepped(each, steps, is_by_element) for each in (ours, theirs)), weights(SHAPES), 1e-4
        )
        saved = through_a_file(theirs.state_dict())
        theirs.load_state_dict(ours.export_state_dict())
        ours.load_state_dict(saved)


@pytest.mark.parametrize(("state_format", "tolerance"), [("8bit", 0.1), ("4bit", 0.5)])
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_quantized_state_of_other_rows_is_not_touched_and_resumes(name, state_format, tolerance):
    ours, resumed, wide = (
        getattr(ravine, name)(weights(SHAPES), **OPTIONS[name], state_format=each)
        for each in (state_format, state_format, "fp32")
    )
    table, *_ = stepped(ours, range(3))
    codes = [value for key, value in ours.state[table].items() if key.endswith("_codes")]
    before = [each[1500:].clone() for each in codes]
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    for source, target in zip(*(each.param_groups[0]["params"] for each in (ours, resumed)), strict=True):
        target.data.copy_(source)
    assert_equal(stepped(resumed, range(3, 8)), stepped(ours, range(3, 8)))
    assert_equal([each[1500:] for each in codes], before)
    assert_follows([table], stepped(wide, range(8))[:1], weights(SHAPES[:1]), tolerance)


def test_no_dense_gradient_is_made(monkeypatch):
    optimizer = ravine.Adagrad(weights(SHAPES), max_grad_norm=0.1)
    stepped(optimizer, [0])
    monkeypatch.setattr(torch.Tensor, "to_dense", None)
    dense = ravine.Adagrad(weights(SHAPES), max_grad_norm=0.1, weight_decay=1e-30)
    actual = stepped(optimizer, range(1, 4))
    monkeypatch.undo()
    assert_follows(actual, stepped(dense, range(4)), weights(SHAPES), 1e-4)


def test_sparse_adam_refuses_what_it_could_only_step_densely():
    with pytest.raises(ValueError, match="single elements of quantized state"):
        stepped(ravine.SparseAdam(weights(SHAPES), state_format="8bit"), [0], is_by_element=True)
