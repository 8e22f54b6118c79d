"""A whole state dict that is loaded into shards, as Trainer does under FSDP2."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from peer_cases import bnb
from sharded_model import Model, assert_same_state, gathered, sharded, train, whole_state
from table import assert_equal, params_of
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import ravine

BUILDERS = {
    "torch": torch.optim.AdamW,
    "bitsandbytes": bnb.AdamW8bit,
    "fp32": ravine.AdamW,
    "8bit": ravine.AdamW8bit,
    "4bit": ravine.AdamW4bit,
    "amsgrad": functools.partial(ravine.AdamW8bit, amsgrad=True),
    "lion": ravine.Lion,
}


def saved_run(name):
    model = Model()
    optimizer = train(BUILDERS[name](model.parameters(), lr=3e-3), range(4))
    torch.optim.lr_scheduler.StepLR(optimizer, 9)  # which adds a key to the groups
    return get_optimizer_state_dict(model, optimizer)


def load(model, optimizer, saved, broadcasts):
    given = None if broadcasts and dist.get_rank() else copy.deepcopy(saved)  # as accelerate does
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    set_optimizer_state_dict(model, optimizer, given, options=options)


def _converted(source, target, broadcasts):
    saved, model = saved_run(source), sharded(Model(), "fsdp")
    (plain := BUILDERS[target](Model().parameters())).load_state_dict(saved)
    load(model, optimizer := BUILDERS[target](model.parameters()), saved, broadcasts)
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    assert_same_state(whole_state(optimizer), whole_state(plain))
    assert_equal(gathered(params_of(train(optimizer, range(4, 6)))), params_of(train(plain, range(4, 6))))


@pytest.mark.parametrize("broadcasts", [True, False])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        *[("torch", "8bit"), ("torch", "fp32"), ("bitsandbytes", "4bit"), ("8bit", "8bit")],
        *[("8bit", "fp32"), ("4bit", "8bit"), ("8bit", "4bit"), ("amsgrad", "8bit"), ("8bit", "amsgrad")],
    ],
)
def test_every_rank_gets_what_one_process_would(ranks, source, target, broadcasts):
    ranks[3].run(_converted, source, target, broadcasts)


def _refused(source, message):
    saved, model = saved_run(source), sharded(Model(), "fsdp")
    if message == "negative":
        saved["state"]["down.weight"]["exp_avg_sq"][-1, -1] = -1  # in the last rank's shard
    optimizer = train(ravine.AdamW(model.parameters()), range(2))
    before = copy.deepcopy(whole_state(optimizer))
    with pytest.raises(ValueError, match=message):
        load(model, optimizer, saved, broadcasts=True)
    assert_same_state(whole_state(optimizer), before)
    train(optimizer, [2])


@pytest.mark.parametrize(("source", "message"), [("lion", "saved by Lion"), ("fp32", "negative")])
def test_every_rank_refuses_before_anything_has_changed(ranks, source, message):
    ranks[2].run(_refused, source, message)
