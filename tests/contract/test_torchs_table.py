"""The inputs and errors that torch holds its own optimizers to, for the rules that ravine shares with it."""

import copy

import pytest
import torch
from marks import each_backend
from table import assert_follows, gradient, through_a_file

import ravine

with getattr(torch.backends, "__allow_nonbracketed_mutation")():  # The import would freeze torch's flags.
    from torch.testing._internal import common_optimizers as table

# torch's Adafactor is another rule than transformers', which ravine's follows. Its SparseAdam refuses these
# dense gradients.
SHARED = [
    each
    for each in table.optim_db
    if each.optim_cls.__name__ in set(ravine.__all__) - {"Adafactor", "SparseAdam"}
]
# By a part of the description of torch's error: what ravine does, and why.
DIFFERENCES = {
    "a param group cannot have duplicate": (ValueError, "torch warns, and then updates it twice"),
    "does not support complex": (TypeError, "every refused dtype is a TypeError"),
    "not capturable": (None, "an lr may be a tensor on every back end"),
    "capturable=False": (None, "so may betas"),
    "betas must be either both": (None, "each is read by itself"),
    "only support 2D": (None, "Muon gives vectors to AdamW, and flattens convolutions"),
}


def cases(make):
    return [
        pytest.param(info, case, id=f"{info.optim_cls.__name__}-{number}")
        for info in SHARED
        for number, case in enumerate(make(info))
    ]


def inputs(info):
    """With foreach, fused and the other flags. The list for CUDA adds capturable and tensor options."""
    on_a_cpu = table._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info)
    on_a_gpu = info.optim_inputs_func(device="cuda", dtype=torch.float32)
    return [case.kwargs for case in (*on_a_cpu, *on_a_gpu)]


def usable(info):
    return [options for options in inputs(info) if not options.get("differentiable")]


def parameters(dtype):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in ((5, 10), (7, 3))
    ]


def pair(info, options, dtype=torch.float32, **own):
    reference = {k: v for k, v in options.items() if k not in ("capturable", "foreach", "fused")}
    ours = getattr(ravine, info.optim_cls.__name__)(parameters(dtype), **copy.deepcopy(options), **own)
    return ours, info.optim_cls(parameters(dtype), **copy.deepcopy(reference))


def stepped(optimizer, steps, schedulers=(), is_sparse=False):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for index, param in enumerate(params):
            parts = [gradient(param.shape, step, index + 2 * part) for part in range(2)]
            grad = (torch.complex(*parts) if param.is_complex() else parts[0]).to(param.dtype)
            param.grad = (grad * (parts[1] > 0)).to_sparse() if is_sparse else grad
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
    return params


def assert_close(info, actual, expected):
    real = [[torch.view_as_real(p) if p.is_complex() else p for p in each] for each in (actual, expected)]
    start = [torch.view_as_real(p) if p.is_complex() else p for p in parameters(actual[0].dtype)]
    # torch's Muon multiplies in bf16. Otherwise this is the rounding of weights near 1 after small steps.
    assert_follows(*real, start, 0.05 if info.optim_cls is torch.optim.Muon else 1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize(("info", "options"), cases(usable))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_steps_and_checkpoints_are_torchs(info, options, dtype):
    ours, theirs = pair(
        info, options, torch.float32 if dtype.is_complex and not info.supports_complex else dtype
    )
    assert_close(info, stepped(ours, range(4)), stepped(theirs, range(4)))
    for param, other in zip(*(each.param_groups[0]["params"] for each in (ours, theirs)), strict=True):
        for key, value in theirs.state[other].items():
            if key != "step" and info.optim_cls is not torch.optim.Adagrad:
                torch.testing.assert_close(ours.state[param][key], value, check_dtype=key != "mu_product")
    saved, exported = through_a_file(theirs.state_dict()), through_a_file(ours.export_state_dict())
    ours.load_state_dict(saved)
    theirs.load_state_dict(exported)
    ours.load_state_dict(through_a_file(ours.state_dict()))
    assert_close(info, stepped(ours, range(4, 7)), stepped(theirs, range(4, 7)))


@pytest.mark.parametrize(("info", "makers"), cases(lambda info: info.scheduler_inputs))
@each_backend
def test_schedulers(info, makers, backend):
    both = pair(info, {"lr": 0.01}, backend=backend)
    assert_close(info, *(stepped(each, range(12), [make(each) for make in makers]) for each in both))


@pytest.mark.parametrize(("info", "options"), cases(lambda i: [i.metadata_for_sparse[0]] * i.supports_sparse))
def test_sparse_gradients(info, options):
    assert_close(info, *(stepped(each, range(4), is_sparse=True) for each in pair(info, options)))


@pytest.mark.parametrize(
    ("info", "options"), cases(lambda i: [o for o in inputs(i) if o.get("differentiable")][:1])
)
def test_a_differentiable_step_is_refused(info, options):
    with pytest.raises(ValueError, match="write past autograd"):
        pair(info, options)


@pytest.mark.parametrize(
    ("info", "case"), cases(lambda info: info.optim_error_inputs_func(device="cpu", dtype=torch.float32))
)
def test_errors_have_torchs_type(info, case):
    """Their words differ, since ravine's also name the remedy."""
    given = case.optimizer_error_input
    error = next((own for part, (own, _) in DIFFERENCES.items() if part in given.desc), case.error_type)

    def attempt():
        params = parameters(torch.float32) if given.params is None else given.params
        getattr(ravine, info.optim_cls.__name__)(params, **given.kwargs).step()

    if error is None:
        attempt()
    else:
        with (pytest.warns if issubclass(error, Warning) else pytest.raises)(error):
            attempt()
