"""DDP, ZeroRedundancyOptimizer and FSDP1 are right or refused, and every rank hears a refusal."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sharded_model import (
    Model,
    assert_as_unsharded,
    assert_same_on_all_ranks,
    build,
    give_gradients,
    mesh,
    train,
    whole,
)
from table import RULES, STORAGES, assert_equal, assert_follows, gradient, params_of, weights
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import ravine
from ravine._distributed import agreement


def _replicas(rule):
    torch.manual_seed(dist.get_rank())
    torch.set_num_threads(1 if rule == "GaLore" else 1 + dist.get_rank())  # LAPACK's SVD depends on it.
    model = nn.parallel.DistributedDataParallel(nn.Linear(320, 256).bfloat16())
    start = model.module.weight.detach().clone()
    optimizer = RULES[rule].build(model.parameters(), state_format="8bit")
    for _ in range(5):
        model(torch.randn(2, 320).bfloat16()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.set_num_threads(1)
    assert_same_on_all_ranks(model.parameters())
    assert not torch.equal(model.module.weight, start)


@pytest.mark.parametrize("rule", RULES)
def test_ddp_replicas_stay_identical_whatever_their_seeds_and_threads(ranks, rule):
    ranks[2].run(_replicas, rule)


def zero(rule, storage="fp32", **options):
    dtype, formats = STORAGES[storage]
    params = list(Model().to(dtype).parameters())
    return ZeroRedundancyOptimizer(params, RULES[rule].cls, **RULES[rule].options | formats | options)


def _zero_through_a_checkpoint(rule):
    first, second = train(zero(rule, "bf16-8bit"), range(10)), zero(rule, "bf16-8bit")
    for rank in range(2):
        first.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            second.load_state_dict(first.state_dict())
    for source, target in zip(*(each.param_groups[0]["params"] for each in (first, second)), strict=True):
        target.data.copy_(source)
    assert_as_unsharded(train(second, range(10, 20)), rule, "bf16-8bit")


@pytest.mark.parametrize("rule", ["AdamW", "Lamb", "Adafactor", "Muon", "ClipLion"])
def test_zero_equals_one_process(ranks, rule):
    ranks[2].run(_zero_through_a_checkpoint, rule)


def _zero_refused(rule, options, message):
    with pytest.raises(ValueError, match=message):
        train(zero(rule, **options), [0])


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("Prodigy", {}, "another step size on each rank.*FSDP2"),
        ("DAdaptLion", {}, "another step size on each rank.*FSDP2"),
        ("Lion", {"max_grad_norm": 1.0}, "clip_grad_norm_"),
        ("ScheduleFreeAdamW", {}, r"eval\(\).*FSDP2"),
    ],
)
def test_zero_refuses_what_spans_parameters(ranks, rule, options, message):
    ranks[2].run(_zero_refused, rule, options, message)


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(96, 50), nn.Tanh(), nn.Linear(50, 3))


def fit(model, rule, **options):
    optimizer = RULES[rule].build(model.parameters(), **options)
    for step in range(4):
        optimizer.zero_grad()
        model(gradient((8, 96), step)).square().mean().backward()
        optimizer.step()
    return model


def fsdp1(use_orig_params):
    return FullyShardedDataParallel(
        small_network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )


def _fsdp1(use_orig_params):
    model = fit(fsdp1(use_orig_params), "AdamW")
    with FullyShardedDataParallel.summon_full_params(model):
        assert_follows(
            model.parameters(),
            list(fit(small_network(), "AdamW").parameters()),
            small_network().parameters(),
            1e-5,
        )
    for rule, options, message in [
        ("Lamb", {}, "norms"),
        ("Adafactor", {}, "norms"),
        ("Muon", {}, "matrix products"),
        ("Prodigy", {}, "step size"),
        ("Lion", {"caution": True}, "means"),
        ("Lion", {"max_grad_norm": 1.0}, "clip_grad_norm_"),
        ("AdamW", {"state_format": "8bit"}, 'state_format="bf16"'),
    ]:
        with pytest.raises(ValueError, match=f"FSDP1.*{message}"):
            fit(fsdp1(use_orig_params), rule, **options)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_takes_element_wise_rules_and_refuses_the_rest(ranks, use_orig_params):
    ranks[2].run(_fsdp1, use_orig_params)


def _cut_inside_a_block():
    (start,) = weights([(64, 96)])
    param = nn.Parameter(distribute_tensor(start.detach().clone(), mesh(2), [Shard(1)]))
    with pytest.raises(ValueError, match=r'inside a block.*state_format="bf16"'):
        train(ravine.Lamb([param], state_format="8bit"), [0])
    assert_equal([param.full_tensor()], [start])
    train(ravine.Lamb([param], state_format="bf16"), [0])


def test_a_cut_inside_a_block_is_refused(ranks):
    ranks[2].run(_cut_inside_a_block)


def _one_rank_at_fault(fault, message):
    model, optimizer = build("Lamb", how="fsdp")
    give_gradients(model.parameters(), 0)
    if dist.get_rank() == 1:
        model.no_blocks.grad = None if fault == "no gradient" else model.no_blocks.grad.clone()
        if fault == "freed":
            model.no_blocks.grad._local_tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert not optimizer.state
    assert_as_unsharded(train(optimizer), "Lamb")


@pytest.mark.parametrize(("fault", "message"), [("no gradient", "different tensors"), ("freed", "no memory")])
def test_a_fault_on_one_rank_is_raised_on_all(ranks, fault, message):
    ranks[3].run(_one_rank_at_fault, fault, message)


def _one_rank_at_fault_later(rule, fault, message):
    model, optimizer = build(rule, how="fsdp")
    train(optimizer, range(3))
    give_gradients(model.parameters(), 3)
    group = optimizer.param_groups[0]
    lr = group["lr"]
    if dist.get_rank() == 1:
        if fault == "lr":
            group["lr"] = float("nan")
        elif fault == "freed":
            model.no_blocks.grad = model.no_blocks.grad.clone()
            model.no_blocks.grad._local_tensor.untyped_storage().resize_(0)
        else:
            model.no_blocks.grad = None
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    group["lr"] = lr
    assert_as_unsharded(train(optimizer, range(3, 20)), rule)


@pytest.mark.parametrize(
    ("rule", "fault", "message"),
    [
        ("AdamW", "lr", "lr must be one number"),
        ("AdamW", "freed", "no memory"),
        *((rule, "no gradient", "different tensors") for rule in ("Lamb", "Prodigy", "Adafactor")),
    ],
)
def test_a_fault_on_one_rank_in_a_later_step_is_raised_on_all(ranks, rule, fault, message):
    ranks[3].run(_one_rank_at_fault_later, rule, fault, message)


def _without_a_cpu_back_end():
    with mock.patch.object(agreement, "_runs_on_cpus", return_value=False):
        model, optimizer = build("Lamb", how="fsdp")
        assert_as_unsharded(train(optimizer), "Lamb")
    give_gradients(model.parameters(), 0)
    if dist.get_rank() == 1:
        model.no_blocks.grad = None
    with mock.patch.object(agreement.Download, "arrived", return_value=None):
        optimizer.step()
    with pytest.raises(ValueError, match="different tensors"):
        train(optimizer, [0])


def test_over_a_group_for_gpus_the_answer_is_read_once_it_has_arrived(ranks):
    ranks[2].run(_without_a_cpu_back_end)


def _quantized_state_by_name():
    model, optimizer = build("AdamW", "bf16-8bit", how="fsdp")
    plain = train(build("AdamW", "bf16-8bit", how=None)[1], range(3))
    train(optimizer, range(3))
    for each in (optimizer, plain):
        for state in each.state.values():
            state["exp_avg"].zero_()
            state["exp_avg_sq"] = 2 * state["exp_avg_sq"]
    assert any("exp_avg_codes" in state for state in optimizer.state_dict()["state"].values())
    train(optimizer, [3])
    assert_equal(map(whole, model.parameters()), params_of(train(plain, [3])))


def test_sharded_quantized_state_is_edited_by_name(ranks):
    ranks[2].run(_quantized_state_by_name)


def _stepping_in_backward():
    for how in ("fsdp", None):
        with pytest.raises(ValueError, match="plain step"):
            build("AdamW", how=how)[1].step_in_backward()


def test_stepping_in_backward_is_refused_on_several_ranks(ranks):
    ranks[2].run(_stepping_in_backward)
