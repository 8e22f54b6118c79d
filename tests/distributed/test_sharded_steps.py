"""The number of ranks does not change the answer."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sharded_model import (
    SHARDINGS,
    Model,
    assert_as_unsharded,
    assert_same_on_all_ranks,
    assert_same_state,
    assert_same_weights,
    build,
    distributed_like,
    gathered,
    give_gradients,
    low_precision_storage,
    mesh,
    train,
    unsharded,
    whole,
    whole_state,
)
from table import RULES, STORAGES, assert_equal, assert_follows, gradient, params_of, weights
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import ravine
from ravine._rules import newton_schulz


def _equals_unsharded(rule, storage, how):
    optimizer = train(build(rule, storage, how)[1])
    assert_same_on_all_ranks(assert_as_unsharded(optimizer, rule, storage))
    assert "llvm" in optimizer.active_backends()
    state, expected = whole_state(optimizer), whole_state(unsharded(rule, storage))
    if RULES[rule].takes_sums:  # the same keys, shapes and dtypes
        torch.testing.assert_close(state, expected, rtol=0, atol=float("inf"))
    else:
        assert_same_state(state, expected)
    if storage.endswith("bit"):
        assert any(key.endswith("_codes") for key in state[0])
    return optimizer.effective_lr()


@pytest.mark.sampled
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("how", "count"),
    # One rank cuts nothing, so it must not be the only case that a rule meets.
    [pytest.param(*each, marks=[pytest.mark.exhaustive] * (each[1] == 1)) for each in SHARDINGS],
)
def test_twenty_steps_equal_the_unsharded_run(ranks, how, count, rule):
    for storage in ("fp32", low_precision_storage(rule, SHARDINGS.index((how, count)))):
        step_sizes = ranks[count].run(_equals_unsharded, rule, storage, how)
        assert step_sizes == step_sizes[:1] * count


@pytest.mark.parametrize("rule", ["Lamb", "Muon"])
def test_a_single_rank_equals_the_unsharded_run(ranks, rule):
    ranks[1].run(_equals_unsharded, rule, "bf16-8bit", "fsdp")


def _with_options(rule, how, options):
    optimizer = train(build(rule, "fp32", how, **options)[1])
    result = assert_as_unsharded(optimizer, rule, takes_sums=True, **options)
    assert_same_on_all_ranks(result)
    if "backend" not in options:
        assert not torch.equal(result[0], params_of(unsharded(rule))[0])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("AdamW", {"caution": True}),
        ("Lion", {"caution": True, "max_grad_norm": 0.5}),
        ("Lamb", {"max_grad_norm": 0.5, "caution": True}),
        ("Muon", {"caution": True}),
        ("SGD", {"max_grad_norm": 0.5}),
        ("Prodigy", {"slice_p": 11}),
        ("Adafactor", {"backend": "eager"}),
    ],
    ids=str,
)
@pytest.mark.parametrize(("how", "count"), [("fsdp", 3), ("fsdp+tp", 4)])
def test_options_that_look_at_whole_tensors_are_global(ranks, how, count, rule, options):
    ranks[count].run(_with_options, rule, how, options)


# Shapes, and their placements on a 2x2 mesh.
_PLACED = [
    ((2, 32, 64), [Shard(0), Shard(2)]),  # experts, each cut across its columns
    ((3, 33, 64), [Shard(1), Replicate()]),
    ((65, 96), [Shard(0), Shard(0)]),
    ((35, 128), [Shard(1), Shard(0)]),
    ((35, 128), [_StridedShard(1, split_factor=2), Shard(1)]),  # FSDP on the dimension of tensor parallel
    ((15, 64, 1, 5), [Shard(0), Shard(1)]),  # blocks that span dimensions
    ((64, 64), [Replicate(), Replicate()]),
    ((3, 1), [Shard(0), Shard(1)]),
    ((3,), [Shard(0), Shard(0)]),
]
if torch.__version__ >= "2.13":  # torch 2.11 cannot gather two matrices that are packed into one.
    _PLACED += [
        ((64, 96), [Replicate(), _StridedShard(0, split_factor=2)]),
        ((35, 128), [Shard(0), _StridedShard(1, split_factor=2)]),
    ]


def _any_placement(rule, storage, options):
    dtype, formats = STORAGES[storage]
    start, plain = (weights([shape for shape, _ in _PLACED], dtype) for _ in range(2))
    params = [
        nn.Parameter(distribute_tensor(weight.detach().clone(), mesh(2, 2), placements, src_data_rank=None))
        for weight, (_, placements) in zip(start, _PLACED, strict=True)
    ]
    optimizer, twin = (train(RULES[rule].build(p, **formats, **options), range(4)) for p in (params, plain))
    for each in zip(gathered(params), plain, start, strict=True):
        assert_same_weights(*([tensor] for tensor in each), rule, storage)
    tolerance = 1e-4 if RULES[rule].takes_sums else 0
    torch.testing.assert_close(whole_state(optimizer), whole_state(twin), rtol=tolerance, atol=tolerance / 10)
    # Whole state is cut to fit.
    optimizer.load_state_dict(twin.state_dict())
    assert_same_state(whole_state(optimizer), whole_state(twin))


@pytest.mark.parametrize(
    ("rule", "storage", "options"),
    [
        ("AdamW", "bf16-4bit", {}),
        ("Muon", "bf16-8bit", {}),
        ("Lamb", "fp32", {}),
        ("Adafactor", "fp32", {}),
        ("Prodigy", "fp32", {"slice_p": 11}),
    ],
    ids=str,
)
def test_shards_of_any_dimension_and_stride(ranks, rule, storage, options):
    ranks[4].run(_any_placement, rule, storage, options)


def _convolutions(rule, options):
    shapes = [(34, 16, 3, 3), (65, 64, 1, 1), (6, 1, 3, 3), (33, 24, 3)]
    start, plain = weights(shapes), weights(shapes)
    params = [nn.Parameter(distribute_tensor(each.detach().clone(), mesh(2), [Shard(0)])) for each in start]
    for each in (params, plain):
        train(RULES[rule].build(each, state_format="8bit", **options), range(4))
    assert_follows(gathered(params), plain, start, 1e-4, flips=5e-3)


@pytest.mark.parametrize(("rule", "options"), [("Adafactor", {}), ("CAME", {"flatten": True})], ids=str)
def test_convolutions_of_the_factored_rules(ranks, rule, options):
    ranks[2].run(_convolutions, rule, options)


def _outlier_on_one_rank(rule):
    (start,), (plain,) = weights([(4, 6)]), weights([(4, 6)])
    param = nn.Parameter(distribute_tensor(start.detach().clone(), mesh(2), [Shard(0)]))
    optimizers = [RULES[rule].build([each]) for each in (param, plain)]
    usual = gradient((4, 6), 0)
    spike = usual * torch.tensor([[1], [1], [1], [300]])
    for steps, grad in ((502, usual), (1, spike), (3, -usual)):
        param.grad, plain.grad = distributed_like(param, grad), grad
        for optimizer in optimizers:
            for _ in range(steps):
                optimizer.step()
    assert_follows(gathered([param]), [plain], [start], 1e-5)
    torch.testing.assert_close(*map(whole_state, optimizers))
    state = optimizers[0].state[param]
    assert state["clipped_batches"] == 1 if rule == "ClipLion" else state["lr_scale"] < 1


@pytest.mark.parametrize("rule", ["ClipLion", "AdaLRLion"])
def test_an_outlier_in_one_shard_is_seen_by_all(ranks, rule):
    ranks[2].run(_outlier_on_one_rank, rule)


def _real_backward(how):
    runs = [build("Lamb", how=each, max_grad_norm=0.1, eps=1e-4) for each in (how, None)]
    for model, optimizer in runs:
        for step in range(5):
            model(gradient((8, 96), step)).backward()
            optimizer.step()
            optimizer.zero_grad()
    actual, expected = (gathered(model.parameters()) for model, _ in runs)
    assert_follows(actual, expected, Model().parameters(), 1e-4)


@pytest.mark.parametrize(("how", "count"), SHARDINGS[2:])
def test_the_next_forward_pass_uses_the_new_weights(ranks, how, count):
    ranks[count].run(_real_backward, how)


def _partial_gradient():
    (plain,) = weights([(7, 6)])
    params = [
        nn.Parameter(distribute_tensor(plain.detach().clone(), mesh(2), [placement]))
        for placement in (Shard(0), Replicate())
    ]
    shares = [gradient((7, 6), rank) for rank in range(2)]
    plain.grad = sum(shares)
    for param in params:
        param.grad = DTensor.from_local(shares[dist.get_rank()].clone(), mesh(2), [Partial()])
    ravine.AdamW([*params, plain]).step()
    assert_equal(gathered(params), [plain, plain])


def test_a_gradient_that_is_a_partial_sum_is_completed(ranks):
    ranks[2].run(_partial_gradient)


def _replaced_memory():
    model, optimizer = build("Lamb", how="fsdp")
    train(optimizer, range(7))
    if dist.get_rank() == 1:  # as FSDP does when a module is moved or loaded
        model.no_blocks._local_tensor = model.no_blocks._local_tensor.clone()
    version = model.no_blocks._version
    assert_as_unsharded(train(optimizer, range(7, 20)), "Lamb")
    assert model.no_blocks._version > version


def test_one_rank_may_replace_its_local_tensor(ranks):
    ranks[2].run(_replaced_memory)


def _averaged_weights():
    optimizers = [train(build("ScheduleFreeAdamW", how=how)[1], range(5)) for how in ("fsdp+tp", None)]
    before = whole(params_of(optimizers[0])[0].detach()).clone()
    for optimizer in optimizers:
        optimizer.eval()
    actual, expected = (gathered(params_of(optimizer)) for optimizer in optimizers)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)
    assert not torch.allclose(actual[0], before)


def test_schedule_free_evaluation_on_shards(ranks):
    ranks[4].run(_averaged_weights)


def _collectives_in_a_step(rule, options, placements, tensors):
    world = mesh(2, 2)
    params = [
        nn.Parameter(distribute_tensor(weight.detach(), world, placements, src_data_rank=None))
        for dtype in (torch.float32, torch.bfloat16)
        for weight in weights([(8, 6), (5, 4)] * (tensors // 4), dtype)
    ]
    optimizer = RULES[rule].build([{"params": params[::2]}, {"params": params[1::2], "lr": 0.5}], **options)
    give_gradients(params, 0)
    optimizer.step()
    groups = [dist.group.WORLD, *world.get_all_groups()]
    before = [group._get_sequence_number_for_group() for group in groups]
    optimizer.step()
    return [group._get_sequence_number_for_group() - n for group, n in zip(groups, before, strict=True)]


@pytest.mark.parametrize(
    ("rule", "options", "expected"),
    [
        ("AdamW", {}, 0),
        ("AdamW", {"max_grad_norm": 1.0}, 1),
        ("Lion", {"caution": True}, 1),
        ("Lamb", {}, 1),
        ("Lamb", {"max_grad_norm": 1.0}, 2),
        ("Prodigy", {}, 1),
        ("DAdaptAdam", {}, 1),
        ("ClipLion", {}, 1),
        ("Adafactor", {}, 3),
        ("Muon", {}, 4),  # there and back, for each of the two dtypes
    ],
    ids=str,
)
def test_collectives_do_not_grow_with_the_tensors_and_spare_replicas(ranks, rule, options, expected):
    for tensors in (4, 24):
        counts = ranks[4].run(_collectives_in_a_step, rule, options, [Replicate(), Shard(0)], tensors)
        assert counts == [[0, 1, 1 + expected]] * 4  # With one in each dimension, the ranks agree to step.


def test_a_sum_takes_one_collective_for_each_dimension_of_the_mesh_that_cuts(ranks):
    assert ranks[4].run(_collectives_in_a_step, "Lamb", {}, [Shard(0), Shard(1)], 24) == [[0, 2, 2]] * 4


@contextlib.contextmanager
def counting_matrices():
    with mock.patch.object(newton_schulz, "iterate", wraps=newton_schulz.iterate) as iterate:
        yield lambda: sum(len(call.args[0]) for call in iterate.call_args_list)


def _muon_in_waves():
    shapes = [(24, 16), (7, 40), (1, 8), (16, 16), (9, 3, 2, 2)] * 2
    plain = weights(shapes)
    params = [nn.Parameter(distribute_tensor(p.detach().clone(), mesh(3), [Shard(0)])) for p in plain]
    with mock.patch("ravine._runtime.plan._TRANSFORMED_ON_A_CPU", 100):
        train(RULES["Muon"].build(plain), range(2))
        optimizer = train(RULES["Muon"].build(params), range(1))
        with counting_matrices() as count:
            train(optimizer, [1])
    assert_follows(gathered(params), plain, weights(shapes), 1e-3)
    return count()


def _muon_under_ddp(how):
    """Each rank ends where a Muon that does all the work itself would, on the same gradients."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6)))
    copies, start = (copy.deepcopy(list(model.parameters())) for _ in range(2))
    optimizer, alone, counts = ravine.NorMuon(model.parameters()), ravine.NorMuon(copies), []
    wrapper = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
    for step in range(3):
        with wrapper.no_sync() if how == "local steps" and step == 1 else contextlib.nullcontext():
            (model if how == "bypassed" else wrapper)(torch.randn(20, 16)).square().mean().backward()
        for own, param in zip(copies, model.parameters(), strict=True):
            own.grad = param.grad.clone()
        alone.step()
        with counting_matrices() as count:
            optimizer.step()
        counts.append(count())
        optimizer.zero_grad()
    assert_follows(model.parameters(), copies, start, 1e-3)
    return counts


@pytest.mark.parametrize(
    ("how", "counts"), [("plain", [2, 2, 2]), ("local steps", [2, 6, 6]), ("bypassed", [6, 6, 6])]
)
def test_ddp_ranks_share_muons_work_while_their_gradients_are_equal(ranks, how, counts):
    assert ranks[3].run(_muon_under_ddp, how) == [counts] * 3


def test_muon_orthogonalises_each_matrix_on_one_rank(ranks):
    matrices = ranks[3].run(_muon_in_waves)
    assert sum(matrices) == 10
    assert min(matrices) >= 2
