"""Which parameters take part in a step, and with what gradients."""

import pytest
import torch
from marks import each_backend, each_rule
from table import RULES, assert_equal, assert_follows, flat, gradient, params_of, train, weights

import ravine


def step_some(optimizer, step, chosen):
    for index, param in enumerate(params_of(optimizer)):
        param.grad = gradient(param.shape, step, index).to(param.dtype) if index in chosen else None
    optimizer.step()


SUBSETS = [{0, 1}, {1, 2}, set(), {0, 2, 4}, {0, 1}, {3}, {0, 1, 2, 3, 4}, {2}, {1, 3}, {0, 1}]


@each_rule
def test_a_tensor_without_a_gradient_is_left_alone(rule):
    optimizer = rule.build(weights(dtype=torch.bfloat16), state_format="8bit")
    params = params_of(optimizer)
    for step, chosen in enumerate(SUBSETS):
        before = [param.clone() for param in params]
        step_some(optimizer, step, chosen)
        assert all(
            torch.equal(p, old)
            for i, (p, old) in enumerate(zip(params, before, strict=True))
            if i not in chosen
        )
    assert [optimizer.state[param]["step"] for param in params] == [5, 6, 4, 3, 2]


@each_backend
def test_each_tensor_counts_its_own_steps_as_in_torch(backend):
    ours, theirs = ravine.AdamW(weights(), backend=backend), torch.optim.AdamW(weights())
    for step, chosen in enumerate(SUBSETS):
        step_some(ours, step, chosen)
        step_some(theirs, step, chosen)
    assert_follows(params_of(ours), params_of(theirs), weights(), 1e-5)


def test_a_group_may_mix_dtypes_and_join_later():
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    params, twins = ([weights([(64, 96)], dtype)[0] for dtype in dtypes] for _ in range(2))
    ours, theirs = ravine.AdamW(params[:3]), torch.optim.AdamW(twins[:3])
    for optimizer, own in ((ours, params), (theirs, twins)):
        train(optimizer, 2)
        optimizer.add_param_group({"params": own[3:], "lr": 1e-2})
        train(optimizer, range(2, 5))
    assert_follows(params[::3], twins[::3], weights([(64, 96)]) * 2, 1e-5)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_refused():
    (tied,) = weights([(8, 8)])
    with pytest.raises(ValueError, match="twice"):
        ravine.Lion([tied, tied])
    with pytest.raises(ValueError, match="more than one parameter group"):
        ravine.Lion([{"params": [tied]}, {"params": [tied]}])


@each_rule
@each_backend
def test_empty_tensors_and_groups_do_not_disturb_their_neighbours(rule, backend):
    shapes = [(3, 5), (7,), ()] * 4
    plain, padded = weights(shapes), weights(shapes)
    mixed = [p for param in padded for p in (*weights([(0,), (0, 5), (5, 0)]), param)]
    for own, groups in ((plain, plain), (padded, [{"params": []}, {"params": mixed}])):
        # A random projection follows the parameter's place in the optimizer.
        optimizer = rule.build(groups, backend=backend, **{"proj": "svd"} if rule is RULES["APOLLO"] else {})
        for step in range(3):
            for param in mixed:
                param.grad = torch.zeros_like(param)
            for index, param in enumerate(own):
                param.grad = gradient(param.shape, step, index)
            optimizer.step()
    assert_follows(padded, plain, weights(shapes), 1e-6)
    assert all(
        v.isfinite().all() for own in optimizer.state.values() for v in own.values() if torch.is_tensor(v)
    )


@each_rule
def test_a_sparse_gradient_is_its_dense_sum(rule):
    results = []
    options = {"weight_decay": 0} if rule.cls.__name__ == "SparseAdam" else {}  # It spares the other rows.
    for sparse in (True, False):
        torch.manual_seed(0)
        model = torch.nn.ModuleList([torch.nn.Linear(8, 2), torch.nn.Embedding(50, 8, sparse=sparse)])
        optimizer = rule.build(model.parameters(), **options)
        for _ in range(3):
            optimizer.zero_grad()
            model[0](model[1](torch.tensor([3, 7, 3]))).square().sum().backward()
            optimizer.step()
        assert model[1].weight.grad.is_sparse == sparse
        results.append(flat(model.parameters()))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)


@each_backend
def test_a_gradient_may_be_wider_than_its_weight(backend):
    (param,) = weights([(64, 96)], torch.bfloat16)
    param.grad_dtype, param.grad = torch.float32, None
    param.grad = gradient(param.shape, 0)
    optimizer = ravine.SGD([param], momentum=0.9, state_format="fp32", backend=backend)
    optimizer.step()
    assert_equal([optimizer.state[param]["momentum_buffer"]], [param.grad])


@each_rule
@each_backend
def test_gradients_are_only_read(rule, backend):
    params = train(rule.build(weights(), backend=backend, max_grad_norm=0.1), 2)
    assert_equal([p.grad for p in params], [gradient(p.shape, 1, i) for i, p in enumerate(params)])


def test_named_parameters_keep_their_names():
    optimizer = RULES["Lamb"].build(torch.nn.Linear(2, 2).named_parameters())
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
