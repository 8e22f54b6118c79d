"""torch.distributed.checkpoint: saved on some ranks, resumed on others."""

import copy
import os
import shutil
import signal
from functools import partial

import pytest
import released
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded_model import (
    LOW_PRECISION,
    assert_as_unsharded,
    assert_same_state,
    build,
    gathered,
    low_precision_storage,
    mesh,
    train,
    whole,
    whole_state,
)
from table import RULES, assert_equal, params_of, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import ravine
from ravine import rules
from ravine._rules.lion import scale_by_lion

HALFWAY = 10


def save(model, optimizer, folder):
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
    )


def load(model, optimizer, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def snapshot(optimizer):
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return gathered(params_of(optimizer)), whole_state(optimizer), groups


def _first_half(rule, storage, how, folder, is_full):
    model, optimizer = build(rule, storage, how)
    train(optimizer, range(HALFWAY))
    if is_full:
        full = get_state_dict(
            model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
        )
        if dist.get_rank() == 0:
            torch.save(full, folder / "full.pt")
    else:
        save(model, optimizer, folder)
    return snapshot(optimizer)


def _second_half(rule, storage, how, folder, is_full):
    model, optimizer = build(rule, storage, how)
    if is_full:
        full = torch.load(folder / "full.pt", weights_only=True) if dist.get_rank() == 0 else ({}, {})
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, full[0], options=options)
        set_optimizer_state_dict(model, optimizer, full[1], options=options)
    else:
        load(model, optimizer, folder)
    loaded = copy.deepcopy(snapshot(optimizer))
    assert_as_unsharded(train(optimizer, range(HALFWAY, 20)), rule, storage)
    return loaded


def assert_resumes(ranks, rule, storage, saving, loading, folder, is_full=False):
    saved = ranks[saving[1]].run(_first_half, rule, storage, saving[0], folder, is_full)[0]
    for params, state, groups in ranks[loading[1]].run(
        _second_half, rule, storage, loading[0], folder, is_full
    ):
        assert_equal(params, saved[0])
        assert_same_state(state, saved[1])
        assert groups == saved[2]


MOVES = [(2, 3), (3, 1), (1, 2)]


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_resumes_on_another_number_of_ranks(ranks, rule, tmp_path):
    before, after = MOVES[list(RULES).index(rule) % len(MOVES)]
    assert_resumes(ranks, rule, low_precision_storage(rule, 0), ("fsdp", before), ("fsdp", after), tmp_path)


@pytest.mark.sampled
@pytest.mark.parametrize("is_full", [False, True], ids=["sharded", "full"])
@pytest.mark.parametrize(("before", "after"), MOVES)
@pytest.mark.parametrize(
    ("rule", "storage"), [("AdamW", LOW_PRECISION[3]), ("Prodigy", LOW_PRECISION[2]), ("Adafactor", "fp32")]
)
def test_codes_d_and_statistics_survive_each_move(ranks, rule, storage, before, after, is_full, tmp_path):
    assert_resumes(ranks, rule, storage, ("fsdp", before), ("fsdp", after), tmp_path, is_full)


def test_from_a_mesh_with_tensor_parallel_to_plain_fsdp(ranks, tmp_path):
    assert_resumes(ranks, "Lamb", "bf16-8bit", ("fsdp+tp", 4), ("fsdp", 3), tmp_path)


def _killed_between_checkpoints(folder):
    model, optimizer = build("AdamW", "bf16-8bit", "fsdp")
    save(model, train(optimizer, range(HALFWAY)), folder)
    train(optimizer, range(HALFWAY, HALFWAY + 3))
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_resumes_from_its_last_checkpoint(ranks, tmp_path):
    with pytest.raises((EOFError, ConnectionError)):
        ranks[2].run(_killed_between_checkpoints, tmp_path)
    ranks[3].run(_second_half, "AdamW", "bf16-8bit", "fsdp", tmp_path, False)


def _into_another_format(folder):
    save(*build("AdamW", "fp32", "fsdp", state_format="8bit"), folder)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        load(*build("AdamW", "fp32", "fsdp", state_format="fp32"), folder)


def test_codes_are_never_read_as_floats(ranks, tmp_path):
    ranks[2].run(_into_another_format, tmp_path)


def _released(folder, unpacked):
    released.assert_distributed_continues(folder, unpacked, mesh(3))


@pytest.mark.exhaustive
@pytest.mark.parametrize("folder", released.FOLDERS, ids=lambda folder: folder.name)
def test_released_checkpoints_of_two_ranks_resume_on_three(ranks, folder, tmp_path):
    shutil.unpack_archive(folder / "distributed.tar.xz", tmp_path)
    ranks[3].run(_released, folder, tmp_path)


def backwards(x, update, backwards=rules.option(False, added_later=True)):
    return -update if backwards else update


# As a later release would add an option.
LaterLion = rules.optimizer("Lion", scale_by_lion, rules.cautious, backwards)


def _between_releases(folder):
    model, optimizer = build("Lion", how="fsdp")
    save(model, train(optimizer, range(HALFWAY)), folder / "earlier")
    later = LaterLion(list(model.parameters()), backwards=True)
    load(model, later, folder / "earlier")
    assert_as_unsharded(train(later, range(HALFWAY, 20)), "Lion")

    save(model, later, folder / "option off")
    load(model, optimizer, folder / "option off")
    assert later.param_groups[0]["backwards"] is False
    later.param_groups[0]["backwards"] = True
    save(model, train(later, [0]), folder / "option on")
    with pytest.raises(ValueError, match=r"backwards.*Upgrade"):
        load(model, optimizer, folder / "option on")


def test_an_added_option_is_read_by_name_and_survives_flattened_checkpoints(tmp_path):
    model, options = nn.ParameterList([torch.ones(4, 4)]), StateDictOptions(flatten_optimizer_state_dict=True)

    def through_files(source, target):
        dcp.save(get_optimizer_state_dict(model, source, options=options), checkpoint_id=tmp_path)
        dcp.load(template := get_optimizer_state_dict(model, target, options=options), checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, target, template, options=options)
        return target.param_groups[0]["backwards"]

    on, off = (partial(LaterLion, list(model), backwards=flag) for flag in (True, False))
    assert on().param_groups[0]["backwards"] is True
    assert (
        on().state_dict()["param_groups"][0].keys()
        == ravine.Lion(model).state_dict()["param_groups"][0].keys()
    )
    assert through_files(ravine.Lion(model), on()) is False
    assert through_files(on(), off()) is True


def test_a_release_that_adds_an_option_reads_earlier_checkpoints(ranks, tmp_path):
    ranks[2].run(_between_releases, tmp_path)


def _without_blocks_in_its_rows():
    def built(state_format, is_sharded=False):
        (param,) = weights([(33, 130)])
        param = nn.Parameter(released.placed(param.detach(), is_sharded and mesh(2)))
        return ravine.AdamW([param], state_format=state_format)

    quantized, plain, shards = train(built("8bit"), range(3)), built("fp32"), built("8bit", is_sharded=True)
    assert "exp_avg_codes" in whole_state(quantized)[0]
    for optimizer in (plain, shards):
        optimizer.load_state_dict(copy.deepcopy(quantized.state_dict()))
        train(optimizer, range(3, 6))
    assert_equal(gathered(params_of(shards)), params_of(plain))
    assert_same_state(whole_state(shards), whole_state(plain))


def test_state_whose_blocks_would_cross_shards_is_kept_in_floats(ranks):
    ranks[2].run(_without_blocks_in_its_rows)


def _after_eval(rule, storage, options, folder):
    options, runs = StateDictOptions(**options), [build(rule, storage, "fsdp") for _ in range(2)]
    (model, first), (twin, second) = runs
    train(first, range(HALFWAY)).eval()
    assert any(whole(state["eval_residual"]).any() for state in first.state.values())
    saved = get_state_dict(model, first, options=options)
    if not options.full_state_dict:
        dcp.save(dict(enumerate(saved)), checkpoint_id=folder)
        saved = get_state_dict(twin, second, options=options)
        dcp.load(saved := {str(key): part for key, part in enumerate(saved)}, checkpoint_id=folder)
        saved = saved["0"], saved["1"]
    set_state_dict(twin, second, model_state_dict=saved[0], optim_state_dict=saved[1], options=options)
    for optimizer in (first, second):
        optimizer.train()
        train(optimizer, range(HALFWAY, HALFWAY + 2))
    assert_equal(gathered(twin.parameters()), gathered(model.parameters()))


@pytest.mark.parametrize("storage", ["bf16-fp32", "bf16-8bit", "fp16"])
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("ScheduleFreeAdamW", {}),
        ("ScheduleFreeAdamW", {"flatten_optimizer_state_dict": True}),
        ("ScheduleFreeAdamW", {"full_state_dict": True, "broadcast_from_rank0": True}),
        ("ProdigyPlusScheduleFree", {}),
    ],
)
def test_a_schedule_free_run_that_was_saved_after_eval_resumes_exactly(
    ranks, rule, storage, options, tmp_path
):
    ranks[2].run(_after_eval, rule, storage, options, tmp_path)
