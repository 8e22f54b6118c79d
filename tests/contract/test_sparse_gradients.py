"""A sparse gradient steps only its rows."""

import copy

import pytest
import torch
from marks import each_backend
from table import assert_equal, assert_follows, gradient, through_a_file, weights

import ravine
from ravine import rules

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
    codes = [value.codes for value in ours.state[table].values() if hasattr(value, "codes")]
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


def sparse(rows, shape, step=0, dtype=torch.float32):
    indices = torch.atleast_2d(torch.as_tensor(rows, dtype=torch.int64))
    values = gradient((indices.shape[1], *shape[len(indices) :]), step).to(dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def some_rows(count, shape, step, dims=1):
    generator = torch.Generator().manual_seed(step)
    return torch.stack([torch.randint(size, (count,), generator=generator) for size in shape[:dims]])


TABLES = {
    "many tiles": (lambda: weights([(9000, 48)])[0], 1, 5000),
    "rows wider than a tile": (lambda: weights([(5, 70001)])[0], 1, 4),
    "two of three dimensions": (lambda: weights([(30, 20, 5)])[0], 2, 200),
    "transposed": (lambda: weights([(24, 300)])[0].detach().T, 1, 100),
    "permuted, two dimensions": (lambda: weights([(20, 30, 5)])[0].detach().transpose(0, 1), 2, 100),
    "strided": (lambda: weights([(300, 48)])[0].detach()[:, ::2], 1, 100),
    "fp64": (lambda: weights([(300, 9)], torch.float64)[0], 1, 100),
}


@each_backend
@pytest.mark.parametrize(("make", "dims", "most"), TABLES.values(), ids=TABLES)
def test_any_table_takes_any_number_of_rows(make, dims, most, backend):
    ours, theirs = make(), make()
    optimizers = (
        ravine.SparseAdam([ours], lr=0.01, backend=backend),
        torch.optim.SparseAdam([theirs], lr=0.01),
    )
    for step, count in enumerate((1, most, 0, 3, most // 2)):
        ours.grad = theirs.grad = sparse(
            some_rows(count, ours.shape, step, dims), ours.shape, step, ours.dtype
        )
        for optimizer in optimizers:
            optimizer.step()
    assert_follows([ours], [theirs], [make()], 1e-4)
    assert_equal([ours == make()], [theirs == make()])


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_sparse_dense_and_absent_gradients_take_turns(dtype, backend):
    def build(kind, **options):
        params = [each.detach().to(dtype) for each in weights([(200, 24)] * 5)]
        return kind(
            [{"params": params[:2]}, {"params": params[2:], "lr": 0.2}], lr_decay=0.1, **options
        ), params

    (ours, actual), (theirs, expected) = build(ravine.Adagrad, backend=backend), build(torch.optim.Adagrad)
    for step in range(9):
        for index, (param, other) in enumerate(zip(actual, expected, strict=True)):
            grad = sparse(some_rows(60, param.shape, step + index), param.shape, step)
            grad = grad * (1 + 2j) if dtype.is_complex else grad
            param.grad = (grad, grad.to_dense(), grad, None)[(step + index * index + index // 3) % 4]
            other.grad = None if param.grad is None else grad.to_dense()
        ours.step()
        theirs.step()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


@each_backend
def test_a_gradient_may_change_its_dtype(backend):
    (param,), (other,) = (weights([(200, 32)], torch.bfloat16) for _ in range(2))
    param.grad_dtype = other.grad_dtype = None
    optimizers = [
        ravine.SGD([each], lr=0.1, weight_rounding="nearest", backend=backend) for each in (param, other)
    ]
    for step, dtype in enumerate((torch.float32, torch.bfloat16, torch.float32)):
        param.grad = sparse([7, 199, 0], param.shape, step, dtype)
        other.grad = param.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
    assert_equal([param], [other])


@each_backend
@pytest.mark.parametrize("columns", [4, 40])
def test_a_rule_may_keep_state_for_each_row(columns, backend):
    def by_rows(x, update):
        total = x.store("sum", x.state("sum", "accumulator", per="row") + rules.mean(update**2, per="row"))
        return update / (rules.sqrt(total) + 1e-8)

    class RowAdagrad(rules.Optimizer, transforms=[by_rows], sparse=lambda group: "lazy"):
        pass

    (param,), (expected,), total = weights([(900, columns)]), weights([(900, columns)]), 0
    optimizer = RowAdagrad([param], lr=0.1, backend=backend)
    for step in range(3):
        param.grad = sparse(some_rows(300, param.shape, step), param.shape, step)
        optimizer.step()
        total = total + param.grad.to_dense().square().mean(1, keepdim=True)
        expected = expected - 0.1 * param.grad.to_dense() / (total.sqrt() + 1e-8)
    torch.testing.assert_close(param, expected)


@each_backend
def test_nothing_is_planned_or_compiled_when_the_rows_vary(backend, monkeypatch):
    (param,) = weights([(3000, 32)])
    optimizer = ravine.SparseAdam([param], backend=backend)
    param.grad = sparse([5], param.shape)
    optimizer.step()
    for name in ("_runtime.plan.Plan._admit", "_optimizer.planner.Plan", "_backends.select.bind"):
        monkeypatch.setattr(f"ravine.{name}", None)
    for count in (2, 3000, 70):
        before, param.grad = param.detach().clone(), sparse(range(count), param.shape)
        optimizer.step()
        assert (param != before).any(1).tolist() == [row < count for row in range(3000)]


@each_backend
@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("rows", [[3, 50], [-1, 3], [2**40], [[0, 1], [8, 0]]])
@pytest.mark.parametrize("name", [*OPTIONS, "AdamW"])
def test_an_index_out_of_range_is_refused_before_any_write(name, rows, earlier_steps, backend):
    params = weights([(50, 8)] * 2)
    optimizer = getattr(ravine, name)(params, backend=backend)
    for param in params:
        param.grad = sparse([1, 49], param.shape)
    for _ in range(earlier_steps):
        optimizer.step()
    before = copy.deepcopy(([param.detach() for param in params], optimizer.state_dict()["state"]))
    params[1].grad = sparse(rows, (50, 8))
    with pytest.raises(IndexError, match=r"Parameter 1 has shape \(50, 8\)"):
        optimizer.step()
    torch.testing.assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_rows_step_one_parameter_at_a_time_without_a_dense_gradient(monkeypatch):
    (param,), (expected,) = weights([(50, 8)]), weights([(50, 8)])
    param.grad = expected.grad = sparse([4, 9, 4], param.shape)
    torch.optim.SGD([expected], lr=0.1).step()
    monkeypatch.setattr(torch.Tensor, "to_dense", None)
    ravine.SGD([param], lr=0.1).step_parameter(param)
    torch.testing.assert_close(param, expected)


@pytest.mark.parametrize("part", [torch.Tensor._indices, torch.Tensor._values])
def test_a_gradient_whose_memory_was_freed_is_refused(part):
    (param,) = weights([(50, 8)])
    optimizer, param.grad = ravine.SparseAdam([param]), sparse([4, 9], param.shape)
    optimizer.step()
    part(param.grad).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        optimizer.step()
