"""Every rule against an independent implementation, with its options away from their defaults."""

import importlib
import math
from typing import NamedTuple

import pytest
import torch
from marks import each_backend
from peers import timm_optim
from table import RULES, SHAPES, assert_follows, gradient, params_of, train, weights

import ravine


class Case(NamedTuple):
    rule: str
    reference: str
    options: dict  # given to both
    ours: dict = {}  # noqa: RUF012
    theirs: dict = {}  # noqa: RUF012

    def build_reference(self, params):
        module, _, name = self.reference.rpartition(".")
        package = timm_optim(module[5:]) if module.startswith("timm.") else importlib.import_module(module)
        reference = getattr(package, name)(params, **self.options, **self.theirs)
        getattr(reference, "train", lambda: None)()
        return reference


def table(name, *without, **changes):
    return {key: value for key, value in (RULES[name].options | changes).items() if key not in without}


LAMB = table("Lamb", "max_trust_ratio")
ADAFACTOR = "transformers.optimization.Adafactor"
CASES = {
    "lion": Case("Lion", "lion_pytorch.Lion", table("Lion")),
    "lion decoupled": Case(
        "Lion", "lion_pytorch.Lion", table("Lion", weight_decay=1e-3, decoupled_weight_decay=True)
    ),
    "lion caution": Case("Lion", "timm.lion.Lion", table("Lion", caution=True)),
    "adam": Case("Adam", "torch.optim.Adam", table("Adam", maximize=True)),
    "adam decoupled": Case("Adam", "torch.optim.Adam", table("AdamW", decoupled_weight_decay=True)),
    "adamw": Case("AdamW", "torch.optim.AdamW", table("AdamW")),
    "adamw amsgrad": Case("AdamW", "torch.optim.AdamW", table("Adam", maximize=True)),
    "adamw caution": Case("AdamW", "timm.adamw.AdamWLegacy", table("AdamW", caution=True)),
    "adamw schedule": Case(
        "AdamW",
        "torch.optim.AdamW",
        table("AdamW", "weight_decay"),
        {"weight_decay": 3e-4, "decay_scaling": "schedule"},
        {"weight_decay": 0.1},
    ),
    "lamb paper": Case("Lamb", "timm.lamb.Lamb", LAMB, {}, {"max_grad_norm": None, "always_adapt": True}),
    "lamb nvidia": Case("Lamb", "timm.lamb.Lamb", LAMB, {"variant": "nvidia"}),
    "lamb nvidia without decay": Case(
        "Lamb", "timm.lamb.Lamb", LAMB | {"weight_decay": 0}, {"variant": "nvidia"}
    ),
    "lamb timm's options": Case(
        "Lamb",
        "timm.lamb.Lamb",
        LAMB
        | {"bias_correction": False, "grad_averaging": False, "max_grad_norm": 3.0, "trust_clip": True}
        | {"always_adapt": True, "caution": True},
    ),
    "lamb cybertronai": Case("Lamb", "torch_optimizer.Lamb", LAMB, {"variant": "cybertronai"}),
    "lamb outer correction": Case(
        "Lamb",
        "torch_optimizer.Lamb",
        LAMB,
        {"outer_correction": True, "max_weight_norm": 2.0},
        {"debias": True, "clamp_value": 2.0},
    ),
    "sgd": Case("SGD", "torch.optim.SGD", table("SGD", maximize=True)),
    "sgd plain": Case("SGD", "torch.optim.SGD", table("SGD", "momentum", "dampening")),
    "sgd nesterov": Case("SGD", "torch.optim.SGD", table("SGD", "dampening", nesterov=True)),
    "sgd decoupled, caution": Case(
        "SGD",
        "timm.sgdw.SGDW",
        table("SGD", "weight_decay", "dampening", caution=True),
        {"weight_decay": 3e-4, "decay_scaling": "schedule"},
        {"weight_decay": 0.1},
    ),
    "adagrad": Case("Adagrad", "torch.optim.Adagrad", table("Adagrad", maximize=True)),
    "adafactor": Case("Adafactor", ADAFACTOR, table("Adafactor")),
    "adafactor unscaled": Case("Adafactor", ADAFACTOR, table("Adafactor", "beta1", scale_parameter=False)),
    "adafactor relative": Case("Adafactor", ADAFACTOR, {}),
    "prodigy": Case("Prodigy", "prodigyopt.Prodigy", table("Prodigy")),
    "prodigy options": Case(
        "Prodigy",
        "prodigyopt.Prodigy",
        table("Prodigy", beta3=0.9, decouple=False, use_bias_correction=True, safeguard_warmup=True)
        | {"growth_rate": 1.1, "slice_p": 3},
    ),
    "prodigy without momentum": Case("Prodigy", "prodigyopt.Prodigy", table("Prodigy", betas=(0, 0.95))),
    "dadapt adam": Case("DAdaptAdam", "dadaptation.DAdaptAdam", table("DAdaptAdam")),
    "dadapt adam options": Case(
        "DAdaptAdam",
        "dadaptation.DAdaptAdam",
        table("DAdaptAdam", decouple=False, use_bias_correction=True, growth_rate=1.1),
    ),
    "dadapt lion": Case("DAdaptLion", "dadaptation.DAdaptLion", table("DAdaptLion")),
    "schedule-free": Case(
        "ScheduleFreeAdamW", "schedulefree.AdamWScheduleFree", table("ScheduleFreeAdamW", weight_lr_power=1.5)
    ),
}


def both(case, dtype, backend, shapes=SHAPES, steps=12):
    ours = RULES[case.rule].cls(weights(shapes, dtype), **case.options, **case.ours, backend=backend)
    theirs = case.build_reference(weights(shapes, dtype))
    for optimizer in (ours, theirs):
        # transformers' relative steps have no lr to schedule.
        is_scheduled = theirs.param_groups[0]["lr"] is not None
        for step in range(steps):
            train(optimizer, [step])
            for group in optimizer.param_groups if is_scheduled else ():
                group["lr"] *= 0.95
    return ours, theirs


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize(
    ("dtype", "backend", "tolerance"), [(torch.float64, "eager", 2e-6), (torch.float32, "llvm", 1e-4)]
)
def test_agrees_with_its_reference(case, dtype, backend, tolerance):
    ours, theirs = both(case, dtype, backend)
    assert ours.active_backends() == (backend,)
    flips = 1e-3 if dtype == torch.float32 and (RULES[case.rule].signs or "caution" in case.options) else 0
    assert_follows(params_of(ours), params_of(theirs), weights(dtype=dtype), tolerance, flips)
    if "d" in ours.param_groups[0]:
        assert ours.param_groups[0]["d"] == pytest.approx(theirs.param_groups[0]["d"], rel=1e-3)
        assert ours.param_groups[0]["d"] > 1.5 * case.options["d0"]


def test_adafactor_warmup_init_and_convolutions():
    shapes = [(6, 4, 3, 3), (40, 30)]
    ours, theirs = both(Case("Adafactor", ADAFACTOR, {"warmup_init": True}), torch.float64, "auto", shapes)
    assert_follows(params_of(ours), params_of(theirs), weights(shapes, torch.float64), 1e-6)


@each_backend
@pytest.mark.parametrize("warmups", [(), ("t_alpha", "t_beta3")])
def test_ademamix(backend, warmups):
    case = Case("AdEMAMix", "bitsandbytes.optim.AdEMAMix", table("AdEMAMix", *warmups))
    ours, theirs = both(case, torch.float32, backend, SHAPES[:4])
    assert_follows(params_of(ours), params_of(theirs), weights(SHAPES[:4]), 1e-3)


@each_backend
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "nesterov": False,
            "adjust_lr_fn": "match_rms_adamw",
            "ns_coefficients": (3.0, -4.0, 1.8),
            "eps": 1e-5,
        },
    ],
)
def test_muon(backend, options):
    """torch multiplies in bf16, and on a CPU ravine does so in fp32."""
    ours, theirs = both(
        Case("Muon", "torch.optim.Muon", table("Muon", **options)), torch.float32, backend, SHAPES[:2]
    )
    assert_follows(params_of(ours), params_of(theirs), weights(SHAPES[:2]), 0.02)


def test_schedule_free_evaluates_the_references_average():
    ours, theirs = both(CASES["schedule-free"], torch.float64, "auto")
    for mode in ("eval", "eval", "train", "train"):
        for optimizer in (ours, theirs):
            getattr(optimizer, mode)()
        assert_follows(params_of(ours), params_of(theirs), weights(dtype=torch.float64), 1e-9)
    ours.eval()
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        ours.step()


def test_dadapt_layer_scale():
    def groups():
        params = weights(dtype=torch.float64)
        return [{"params": params[:2], "layer_scale": 0.3}, {"params": params[2:]}]

    case = CASES["dadapt adam"]
    ours, theirs = ravine.DAdaptAdam(groups(), **case.options), case.build_reference(groups())
    assert_follows(train(ours, 12), train(theirs, 12), weights(dtype=torch.float64), 1e-6)


@each_backend
@pytest.mark.parametrize(("variant", "lowest", "is_l2"), [("deepspeed", 0.01, False), ("opennmt", 0.0, True)])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_lamb_variants_that_no_package_runs_on_a_cpu(backend, variant, lowest, is_l2, scale):
    start = scale * weights([(20, 30)])[0].detach()
    param = torch.nn.Parameter(start.clone())
    train(ravine.Lamb([param], lr=0.01, weight_decay=1e-3, variant=variant, backend=backend), 6)

    p, m, v = start.double(), 0.0, 0.0
    for t in range(1, 7):
        g = gradient(p.shape, t - 1).double() + is_l2 * 1e-3 * p
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        u = m / (v.sqrt() + 1e-8) + (not is_l2) * 1e-3 * p
        p = p - 0.01 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * (p.norm() / u.norm()).clamp(lowest, 10) * u
    assert_follows([param], [p], [start], 1e-3)


@pytest.mark.parametrize("name", [name for name in RULES if name != "Lamb"])
def test_max_grad_norm_is_torchs_clipping_without_touching_the_gradients(name):
    ours, twin = RULES[name].build(weights(), max_grad_norm=0.5), RULES[name].build(weights())
    twin.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(params_of(twin), 0.5) and None)
    assert_follows(
        train(ours, 5), train(twin, 5), weights(), 5e-3 if RULES[name].uses_torch_code else 1e-4, flips=1e-3
    )
    for index, param in enumerate(params_of(ours)):
        assert torch.equal(param.grad, gradient(param.shape, 4, index))
