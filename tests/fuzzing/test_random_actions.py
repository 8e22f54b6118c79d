"""Random sequences of what people do to an optimizer, checked against torch's and against a fresh copy."""

import copy
import random

import pytest
import torch
from marks import each_backend, each_format, each_rule
from table import assert_equal, gradient, params_of, through_a_file, weights
from torch import nn

import ravine

IN_TORCH = {
    "AdamW": {"betas": (0.8, 0.9), "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.2},
}
SHAPES = [(96, 48), (37,), (64, 64), (3, 5, 4)]


def tensors_of(state):
    return [key for key, value in state.items() if torch.is_tensor(value) and value.ndim and key != "wrapper"]


def change_lr(optimizer, group, param, choose):
    group["lr"] = choose.choice([float, torch.tensor])(choose.uniform(0, 0.02))


def change_an_option(optimizer, group, param, choose):
    group["maximize"] = choose.random() < 0.5
    if "momentum" in group:
        group["momentum"] = choose.choice([0, 0.5, 0.9])


def reset(optimizer, group, param, choose):
    optimizer.state[param].clear() if choose.random() < 0.5 else optimizer.state.pop(param, None)


def scale_state(optimizer, group, param, choose):
    state, factor, is_in_place = optimizer.state[param], choose.choice([0, 0.5]), choose.random() < 0.5
    for key in sorted(state.keys() & {"exp_avg", "momentum_buffer"}):
        state[key] = state[key].mul_(factor) if is_in_place else state[key] * factor


def move_memory(optimizer, group, param, choose):
    def moved(tensor):
        return tensor.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)

    move = moved if choose.random() < 0.5 else torch.clone
    param.data = move(param.data)
    optimizer.state[param].update(
        {key: move(optimizer.state[param][key]) for key in tensors_of(optimizer.state[param])}
    )


def resize(optimizer, group, param, choose):
    rows = torch.tensor(choose.choices(range(len(param)), k=choose.choice([3, 50, 120])))
    state, new = optimizer.state.pop(param, {}), nn.Parameter(param.detach()[rows])
    keys = tensors_of(state)
    if any(len(state[key]) != len(param) for key in keys):  # Blocks that cross rows can only go by name.
        keys = [key for key in keys if not key.endswith(("_codes", "_scales"))]
    optimizer.state[new] = state | {key: state[key][rows] for key in keys}
    group["params"][[each is param for each in group["params"]].index(True)] = new


def save_and_load(optimizer, group, param, choose):
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))


def add_a_group(optimizer, group, param, choose):
    optimizer.add_param_group({"params": weights([(8, 16)], seed=choose.randrange(99)), "weight_decay": 0})


def freeze_or_thaw(optimizer, group, param, choose):
    param.requires_grad_(not param.requires_grad)


def keep_a_wrappers_state(optimizer, group, param, choose):
    if tensors_of(optimizer.state[param]):  # torch's own would take the key for a sign that it has started.
        optimizer.state[param]["wrapper"] = torch.tensor([choose.random()])


ACTIONS = [change_lr, change_an_option, reset, scale_state, move_memory, resize, save_and_load, add_a_group]
ACTIONS += [freeze_or_thaw, keep_a_wrappers_state, copy.deepcopy]
GRADIENTS = [
    torch.clone,
    torch.clone,
    lambda g: None,
    lambda g: torch._neg_view(-g),
    lambda g: g.repeat(2, *[1] * (g.ndim - 1))[len(g) :],
]


def run(optimizer, seed, actions=ACTIONS):
    """Gives the optimizer before and after each step."""
    choose = random.Random(seed)
    for step in range(12):
        for action in choose.choices(actions, k=choose.randint(0, 2)):
            if action is copy.deepcopy:
                optimizer = action(optimizer)
            else:
                group = choose.choice(optimizer.param_groups)
                action(optimizer, group, choose.choice(group["params"]), choose)
        for index, param in enumerate(params_of(optimizer)):
            param.grad = (
                choose.choice(GRADIENTS)(gradient(param.shape, step, index)) if param.requires_grad else None
            )
        yield optimizer
        optimizer.step()
        yield optimizer


def assert_alike(ours, theirs, state_error, rounded):
    """Then gives torch's optimizer our values, so that the errors of quantizing do not add up.

    `rounded` has the parameters whose float state the next step will quantize first.
    """
    for param, other in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(param, other, rtol=0, atol=1e-2 if param in rounded else 1e-6)
        other.data.copy_(param)
        own, expected = ours.state[param], theirs.state[other]
        assert own.get("wrapper") == expected.get("wrapper")
        for key in tensors_of(expected):
            assert (own[key] - expected[key]).norm() <= state_error * expected[key].norm()
            expected[key].copy_(own[key])
        is_float = any(
            type(own[key]) is torch.Tensor for key in set(tensors_of(expected)) - {"max_exp_avg_sq"}
        )
        is_quantized = ours.defaults["state_format"] == "8bit" and param.numel() >= 2048
        (rounded.add if is_float and is_quantized else rounded.discard)(param)


@pytest.mark.sampled
@pytest.mark.parametrize("name", IN_TORCH)
@pytest.mark.parametrize(("backend", "state_format"), [("llvm", "auto"), ("eager", "auto"), ("llvm", "8bit")])
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.exhaustive)])
def test_random_actions(name, backend, state_format, seeds):
    def built(package, **options):
        params = weights(SHAPES)
        return getattr(package, name)(
            [{"params": params[:2]}, {"params": params[2:]}], lr=0.01, **IN_TORCH[name], **options
        )

    for seed in seeds:
        runs = (
            run(built(ravine, backend=backend, state_format=state_format), seed),
            run(built(torch.optim), seed),
        )
        rounded = set()
        for ours, theirs in zip(*runs, strict=True):
            assert_alike(ours, theirs, 1e-5 if state_format == "auto" else 0.1, rounded)


@pytest.mark.sampled
@each_rule
@each_backend
@each_format
def test_after_random_actions_a_step_is_that_of_a_fresh_copy(rule, backend, state_format):
    """The copy has no plan, pointers or numbers left from earlier steps."""
    params = weights(SHAPES)
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    optimizer = rule.build(groups, backend=backend, state_format=state_format)
    # Only the owner of a factored or projected state would know how to resize it.
    actions = [action for action in ACTIONS if action is not resize]
    for seed in range(2):
        steps = run(optimizer, f"{rule.cls.__name__} {backend} {state_format} {seed}", actions)
        for optimizer in steps:
            twin = copy.deepcopy(optimizer)
            for param, other in zip(params_of(optimizer), params_of(twin), strict=True):
                other.grad = param.grad
            twin.step()
            assert_equal(params_of(next(steps)), params_of(twin))
