"""A checkpoint that a release saved opens in every later one. If one of these fails, write a migration."""

import shutil

import pytest
import released
import torch
from documented_codes import assert_holds_the_values_of
from table import FORMATS, RULES

from ravine._optimizer.added import FORMAT_VERSION

each_release = pytest.mark.parametrize("folder", released.FOLDERS, ids=lambda folder: folder.name)


def test_every_format_version_rule_and_state_format_has_a_checkpoint():
    assert {int(folder.name.split("-")[1]) for folder in released.FOLDERS} == set(
        range(1, FORMAT_VERSION + 1)
    )
    cases = {case for folder in released.FOLDERS for case in torch.load(folder / "weights.pt")}
    assert cases == {f"{name}-{state_format}" for name in RULES for state_format in FORMATS}


@each_release
def test_plain_checkpoints_open_whole_and_continue(folder):
    saved, expected = (torch.load(folder / name, weights_only=True) for name in ("plain.pt", "weights.pt"))
    for case, checkpoint in saved.items():
        optimizer = released.new_optimizer(case, model := released.new_model(case))
        optimizer.load_state_dict(checkpoint)
        torch.testing.assert_close(optimizer.state_dict()["state"], checkpoint["state"], rtol=0, atol=0)
        assert_holds_the_values_of(optimizer, checkpoint)
        groups = [group | {"ravine_format": FORMAT_VERSION} for group in checkpoint["param_groups"]]
        assert optimizer.state_dict()["param_groups"] == groups
        assert case.endswith("bit") == any(key.endswith("_codes") for key in checkpoint["state"][0])
        released.assert_continues(case, model, optimizer, expected[case])


@each_release
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints_of_two_ranks_continue_on_one(folder, tmp_path):
    shutil.unpack_archive(folder / "distributed.tar.xz", tmp_path)
    released.assert_distributed_continues(folder, tmp_path)
