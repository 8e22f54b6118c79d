"""`ravine convert`, judged by the optimizers that load its result."""

import copy
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peer_cases import bnb
from safetensors.torch import save_file
from table import RULES, assert_equal, assert_follows, params_of, train, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from typer.testing import CliRunner

import ravine
from ravine._cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SHAPES = ((64, 128), (128, 256), (37,), ())
ODD_SHAPES = ((32, 16, 3, 3), (33, 130), (64, 96))
ADAM = {"lr": 3e-3, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
BUILDERS = {
    "torch": torch.optim.AdamW,
    "bitsandbytes": lambda params, **options: bnb.AdamW8bit(params, **options),
    "bitsandbytes32bit": lambda params, **options: bnb.AdamW32bit(params, **options),
    **{name: getattr(ravine, name) for name in ("adamw", "adamw_bf16", "adamw8bit", "adamw4bit")},
}


def convert(*arguments, fails_with=None):
    result = CliRunner().invoke(app, ["convert", *map(str, arguments)])
    assert result.exit_code == (2 if fails_with else 0), (result.output, result.exception)
    assert (fails_with or "Wrote") in result.output
    return result.output


def mid_run(name, shapes=SHAPES):
    model = nn.ParameterList(weights(shapes))
    train(optimizer := BUILDERS[name](model.parameters(), **ADAM), 6)
    model.zero_grad()
    return model, optimizer


def assert_goes_on_alike(resumed, original, *names):
    tolerance = max(
        0.3 if "4bit" in x else 1e-5 if x in ("torch", "adamw") or "32" in x else 0.08 for x in names
    )
    start = copy.deepcopy(params_of(original))
    assert_follows(train(resumed, range(6, 9)), train(original, range(6, 9)), start, tolerance)


@pytest.mark.sampled
@pytest.mark.parametrize("to", BUILDERS)
@pytest.mark.parametrize("source", BUILDERS)
def test_a_file_goes_on_in_the_other_optimizer(source, to, tmp_path):
    model, original = mid_run(source)
    shapes = {"model": model.state_dict()} if "4bit" in source else {}
    torch.save({"epoch": 3, "optimizers": [original.state_dict()], **shapes}, old := tmp_path / "old.pt")
    before = old.read_bytes()
    assert "4/4" in convert(old, tmp_path / "new.pt", "--to", to)
    assert (old.read_bytes(), sorted(os.listdir(tmp_path))) == (before, ["new.pt", "old.pt"])
    saved, resumed = torch.load(tmp_path / "new.pt"), BUILDERS[to](copy.deepcopy(model).parameters())
    other = mid_run(to)[1]  # bitsandbytes' own method nests the state, and it loads both forms.
    expected = (torch.optim.Optimizer if "bytes" in to else type(other)).state_dict(other)["state"]
    torch.testing.assert_close(saved["optimizers"][0]["state"], expected, rtol=0, atol=float("inf"))
    resumed.load_state_dict(saved["optimizers"][0])
    assert saved["epoch"] == 3
    assert_goes_on_alike(resumed, original, source, to)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("source", "to"),
    [
        ("torch", "adamw"),
        ("torch", "adamw8bit"),
        ("adamw4bit", "torch"),
        ("adamw8bit", "adamw4bit"),
        ("adamw_bf16", "adamw8bit"),
    ],
)
def test_a_distributed_checkpoint_loads_once_it_is_converted(source, to, is_flat, tmp_path):
    model, original = mid_run(source, SHAPES + ODD_SHAPES)
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)

    def state_of(model, optimizer):
        saved = get_optimizer_state_dict(model, optimizer, options=options)
        return {"model": model.state_dict(), "optimizer": saved, "loader": range(3 * (optimizer is original))}

    dcp.save(state_of(model, original), checkpoint_id=tmp_path / "old")
    twin = nn.ParameterList(weights(SHAPES + ODD_SHAPES, seed=5))
    state = state_of(twin, resumed := BUILDERS[to](twin.parameters()))
    if to != "torch":
        with pytest.raises(dcp.CheckpointException, match="run `ravine convert`"):
            dcp.load(state, checkpoint_id=tmp_path / "old")
    convert(tmp_path / "old", tmp_path / "new", "--to", to)
    dcp.load(state, checkpoint_id=tmp_path / "new")
    set_optimizer_state_dict(twin, resumed, state["optimizer"], options=options)
    assert_equal(twin, model)
    assert state["loader"] == range(3)
    assert_goes_on_alike(resumed, original, source, to)


@pytest.mark.sampled
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("saved", "live"), [("fp32", "8bit"), ("4bit", "fp32")])
def test_every_rule_gets_the_state_that_loading_would_give_it(name, saved, live, tmp_path):
    shapes, rule = SHAPES + ODD_SHAPES, RULES[name]
    model = nn.ParameterList(weights(shapes))
    train(original := rule.build(model.named_parameters(), state_format=saved), 3)
    torch.save({"model": model.state_dict(), "optimizer": original.state_dict()}, tmp_path / "old.pt")
    to = next(key for key, (cls, _) in ravine._optimizer.registry.NAMED.items() if cls is rule.cls)
    convert(tmp_path / "old.pt", tmp_path / "new.pt", "--to", f"{to}_{live}")
    (loaded := rule.build(model.named_parameters(), state_format=live)).load_state_dict(original.state_dict())
    actual, expected = torch.load(tmp_path / "new.pt")["optimizer"], loaded.state_dict()
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)
    assert actual["param_groups"] == expected["param_groups"]


@pytest.mark.parametrize("shapes", [ODD_SHAPES, ((64, 64, 3, 3), (128, 64, 1, 1))])
def test_shapes_that_4_bit_state_does_not_show_come_from_the_weights(shapes, tmp_path):
    model, original = mid_run("adamw4bit", shapes)
    torch.save(original.state_dict(), old := tmp_path / "old.pt")
    convert(old, new := tmp_path / "new.pt", "--to", "torch", fails_with="--weights")
    save_file({f"w{key}": value for key, value in model.state_dict().items()}, tmp_path / "model.safetensors")
    convert(old, new, "--to", "torch", "--weights", tmp_path / "model.safetensors")
    (resumed := torch.optim.AdamW(copy.deepcopy(model).parameters())).load_state_dict(torch.load(new))
    assert_goes_on_alike(resumed, original, "adamw4bit")


def test_a_schedule_free_run_in_bf16_keeps_its_residual(tmp_path):
    model, twin = (nn.ParameterList(weights(SHAPES, torch.bfloat16)) for _ in range(2))
    train(original := ravine.ScheduleFreeAdamW(model.parameters(), lr=0.03), 6)
    original.eval()
    saved = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, original)}
    dcp.save(saved, checkpoint_id=tmp_path / "old")
    convert(tmp_path / "old", tmp_path / "new", "--to", "schedule_free_adamw8bit")
    resumed = ravine.ScheduleFreeAdamW(twin.parameters(), state_format="8bit")
    state = {"model": twin.state_dict(), "optimizer": get_optimizer_state_dict(twin, resumed)}
    dcp.load(state, checkpoint_id=tmp_path / "new")
    set_optimizer_state_dict(twin, resumed, state["optimizer"])
    resumed.train(), original.train()
    assert_equal(twin, model)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_input_is_refused_and_nothing_is_written_or_run(tmp_path):
    old, new, folder = tmp_path / "old.pt", tmp_path / "new.pt", tmp_path / "folder"
    torch.save(mid_run("adamw8bit")[1].state_dict(), old)
    convert(old, old, "--to", "torch", fails_with="Nothing is overwritten")
    convert(old, new, "--to", "lion8bit", fails_with="saved by AdamW")
    convert(old, new, "--to", "adamw9bit", fails_with="Did you mean")
    convert(old, new, "--to", "fused", fails_with="as they are")
    convert(tmp_path / "none.pt", new, "--to", "torch", fails_with="No such file")
    for content, reason in [
        (ravine.Lion(weights()).state_dict(), "exports no Lion to torch"),
        (ravine.AdamW(weights(), caution=True).state_dict(), "has no caution=True"),
        (torch.optim.Rprop(weights()).state_dict(), "does not know"),
        ({"weight": torch.ones(3)}, "holds no optimizer"),
        ({"param_groups": 3}, "is damaged"),
        (MakesAFolder(tmp_path / "ran"), "without running code"),
    ]:
        torch.save(content, old)
        convert(old, new, "--to", "torch", fails_with=reason)
    folder.mkdir()
    convert(folder, new, "--to", "torch", fails_with="no distributed checkpoint")
    (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    convert(folder, new, "--to", "torch", fails_with="mkdir")
    convert(folder, folder / "new", "--to", "torch", fails_with="lies inside")
    assert sorted(os.listdir(tmp_path)) == ["folder", "old.pt"]
