"""What ai-toolkit's trainer asks of the result of `get_optimizer`."""

import copy
import sys

import pytest
import torch
from torch import nn

import ravine


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(64)).square().sum().backward()
    optimizer.step()


def test_swapping_trains_a_share_at_a_time_and_in_the_end_everything():
    model = network()
    start, optimizer = copy.deepcopy(model), ravine.get_optimizer(model.parameters(), "adafactor", 1e-3)
    optimizer.enable_paramiter_swapping(0.3)
    for _ in range(100):
        optimizer.swap_paramiters()
        assert (
            0 < sum(param.numel() for param in model.parameters() if param.requires_grad) <= 0.3 * 8 * 65 * 64
        )
        step(model, optimizer)
    assert not any(map(torch.equal, model.parameters(), start.parameters()))
    assert optimizer.get_learning_rates() == [1e-3]
    assert copy.deepcopy(optimizer).state_dict()["state"].keys() == optimizer.state_dict()["state"].keys()


def test_swapping_may_be_asked_for_among_the_options():
    model = network()
    ravine.get_optimizer(model.parameters(), "adafactor", 1e-3, {"do_paramiter_swapping": True})
    assert not all(param.requires_grad for param in model.parameters())


@pytest.mark.parametrize(("name", "decouple"), [("adam8", False), ("adam8", True), ("adamw8", True)])
def test_takes_over_from_its_8bit_adam(name, decouple):
    def as_it_saves(values):
        scale = values.abs().max().item() / 127
        values.copy_((codes := (values / scale).round()) * scale)
        return {"_type": "Auto8bitTensor", "state": {"quantized": codes.to(torch.int8), "scale": scale}}

    def step_on_even_gradients(model, optimizer):
        for param in model.parameters():
            param.grad = 1 + torch.rand(param.shape, generator=torch.Generator().manual_seed(0))
        optimizer.step()

    model, options = network(), {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.5}
    peer = torch.optim.Adam(model.parameters(), decoupled_weight_decay=decouple, **options)
    step_on_even_gradients(model, peer)
    state = {
        key: {"step": 1, "exp_avg": as_it_saves(own["exp_avg"]), "exp_avg_sq": as_it_saves(own["exp_avg_sq"])}
        for key, own in peer.state_dict()["state"].items()
    }
    twin = copy.deepcopy(model)
    ours = ravine.get_optimizer(twin.parameters(), name, 1.0, {"decouple": decouple})
    assert ours.defaults["decoupled_weight_decay"] == decouple
    ours.load_state_dict(
        {"state": state, "param_groups": [options | {"decouple": decouple, "params": list(state)}]}
    )
    step_on_even_gradients(model, peer)
    step_on_even_gradients(twin, ours)
    torch.testing.assert_close(list(twin.parameters()), list(model.parameters()), atol=1e-3, rtol=0)


def test_the_launcher_takes_over_only_ravines_names(tmp_path, monkeypatch):
    (tmp_path / "toolkit").mkdir()
    (tmp_path / "toolkit/optimizer.py").write_text(
        "def get_optimizer(*args, **kwargs):\n    return 'its own'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    ravine.patch_trainers()
    from toolkit.optimizer import get_optimizer

    del sys.modules["toolkit"], sys.modules["toolkit.optimizer"]
    assert get_optimizer(network().parameters(), "lion", learning_rate=1e-4) == "its own"
    optimizer = get_optimizer(
        network().parameters(), "ravine_lion8bit", learning_rate=1e-4, optimizer_params={}
    )
    assert (type(optimizer), optimizer.defaults["state_format"]) == (ravine.Lion, "8bit")
