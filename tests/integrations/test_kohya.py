"""kohya's sd-scripts are no package, so these tests use a stand-in, with the real accelerate.

It keeps kohya's conventions: a dotted name is imported and called, the name's ending decides on `eval()`, and
the fused pass takes only Adafactor and calls `step_param` on accelerate's wrapper.
"""

import argparse
import importlib
import inspect
import sys

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.tracking import GeneralTracker
from schedulefree import AdamWScheduleFree
from torch import nn
from transformers.optimization import Adafactor

import ravine

LIBRARY = {
    "__init__": "",
    "train_util": """
import ast, pkgutil
def get_optimizer(args, trainable_params):
    assert not args.fused_backward_pass or args.optimizer_type.lower() == "adafactor"
    optimizer_kwargs = {k: ast.literal_eval(v) for k, v in (x.split("=") for x in args.optimizer_args)}
    found = pkgutil.resolve_name(args.optimizer_type)
    return "", "", found(trainable_params, lr=args.learning_rate, **optimizer_kwargs)
""",
    "adafactor_fused": "def patch_adafactor_fused(optimizer):\n    raise NotImplementedError\n",
}


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    for name, source in LIBRARY.items():
        (tmp_path / f"library/{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield [importlib.import_module(f"library.{name}") for name in ("train_util", "adafactor_fused")]
    for name in ("library", "library.train_util", "library.adafactor_fused"):
        del sys.modules[name]


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        self.logs = []

    def log(self, values, step=None):
        self.logs.append(values)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1))


def losses(model):
    for inputs in torch.randn(6, 8, 64, generator=torch.Generator().manual_seed(0)):
        yield (model(inputs) - inputs[:, :1]).square().mean()


def train(library, name, lr, *arguments, fused=False, clip=0.0, **more):
    settings = {"optimizer_args": list(arguments), "gradient_accumulation_steps": 1} | more
    args = argparse.Namespace(optimizer_type=name, learning_rate=lr, fused_backward_pass=fused, **settings)
    accelerator, model = Accelerator(cpu=True), network()
    accelerator.trackers = [Tracker()]
    optimizer = accelerator.prepare(library[0].get_optimizer(args, [{"params": list(model.parameters())}])[2])
    if fused:
        library[1].patch_adafactor_fused(optimizer)

        def hook(param):
            optimizer.step_param(param, optimizer.param_groups[0])
            param.grad = None

        for param in model.parameters():
            param.register_post_accumulate_grad_hook(hook)
    for loss in losses(model):
        accelerator.backward(loss)
        if clip:
            accelerator.clip_grad_norm_(model.parameters(), clip)
        if not fused:
            optimizer.step()
            optimizer.zero_grad()
        accelerator.log({"loss": loss.item()})
    if args.optimizer_type.lower().endswith("schedulefree"):
        optimizer.eval()
    return nn.utils.parameters_to_vector(model.parameters()), args, accelerator.trackers[0].logs


def by_peer(rule, **options):
    model = network()
    optimizer = rule(model.parameters(), **options)
    getattr(optimizer, "train", lambda: None)()
    for loss in losses(model):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    getattr(optimizer, "eval", lambda: None)()
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "peer", "options"),
    [
        ("Adafactor", (), Adafactor, {"relative_step": False, "scale_parameter": False}),
        ("Adafactor", ("scale_parameter=True",), Adafactor, {"relative_step": False}),
        ("ScheduleFreeAdamW", ("r=0.5",), AdamWScheduleFree, {"r": 0.5}),
        ("AdamWScheduleFree", (), AdamWScheduleFree, {}),
        ("SGDNesterov", (), torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_trains_as_the_original_with_or_without_the_launcher(
    name, arguments, peer, options, is_patched, library
):
    if is_patched:
        ravine.patch_trainers()
    else:  # An earlier test may have asked for the patches.
        library[0].get_optimizer = inspect.unwrap(library[0].get_optimizer)
    torch.testing.assert_close(
        train(library, f"ravine.{name}", 2e-3, *arguments)[0], by_peer(peer, lr=2e-3, **options)
    )


@pytest.mark.filterwarnings("ignore:.*not paged")
@pytest.mark.parametrize("name", [name for name in ravine.names("kohya") if "." not in name])
def test_every_name_is_a_class(name):
    optimizer = getattr(ravine, name)(network().parameters())
    expected = ravine.create(f"ravine.{name}", network().parameters(), dialect="kohya")
    assert isinstance(optimizer, type(expected))
    assert optimizer.defaults == expected.defaults or name == "Adafactor"


@pytest.mark.parametrize("name", ["AdamW8bit", "Adafactor", "Lamb", "AdamWScheduleFree"])
def test_the_fused_pass_gives_the_plain_steps(name, library):
    ravine.patch_trainers()
    fused, plain = (train(library, f"ravine.{name}", 2e-3, fused=each)[0] for each in (True, False))
    assert torch.equal(fused, plain)
    with pytest.raises(ValueError, match="cannot go with gradient_accumulation_steps"):
        train(library, f"ravine.{name}", 2e-3, fused=True, gradient_accumulation_steps=2)


def test_prodigy_goes_by_the_name_for_which_kohya_logs_d(library, capsys):
    from ravine._advice.doctor import unattended

    ravine.patch_trainers()
    _, args, logs = train(library, "ravine.Prodigy8bit", 1.0, "d0=1e-4", "doctor=True", clip=1.0)
    assert args.optimizer_type == "Prodigy"
    assert logs[-1]["effective_lr"] > logs[0]["effective_lr"] == 1e-4
    assert logs[0]["grad_norm"] > 1
    # With fused_optimizer_groups it asks again.
    assert library[0].get_optimizer(args, network().parameters())[2].defaults["state_format"] == "8bit"
    unattended.finish()
    assert "Prodigy, 6 steps" in capsys.readouterr().out
