"""DeepSpeed hands an optimizer flat vectors. Element-wise rules are right on those; others are refused."""

import importlib
import os

import pytest
import torch
import torch.distributed as dist
from table import RULES, assert_equal, assert_follows, gradient
from torch import nn

import ravine

CONFIGS = {
    "no ZeRO": {},
    "stage 1": {"zero_optimization": {"stage": 1, "reduce_bucket_size": 10_000}},
    "stage 2": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000}},
    "stage 3": {"zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000, "sub_group_size": 100}},
}
CONFIGS["bf16, no ZeRO"] = {"bf16": {"enabled": True}}
CONFIGS["bf16"] = CONFIGS["stage 1"] | CONFIGS["bf16, no ZeRO"] | {"data_types": {"grad_accum_dtype": "fp32"}}
FLAT = [name for name in CONFIGS if "no ZeRO" not in name]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(96, 64), nn.Tanh(), nn.Linear(64, 3))


def build(model, rule, **options):
    vectors, matrices = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (1, 2))
    first = {"use_muon": False} if rule == "Muon" else {"weight_decay": 0.0}
    return RULES[rule].build([{"params": vectors, **first}, {"params": matrices}], **options)


def engine_for(config, rule, named=None, **options):
    rank = str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
    import deepspeed

    # It would spend a minute on compiling a faster all-reduce.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    model = network()
    common = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }
    if named:
        ravine.patch_trainers()
        settings = common | CONFIGS[config] | named | {"zero_allow_untested_optimizer": False}
        return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]
    return deepspeed.initialize(
        model=model, optimizer=build(model, rule, **options), config=common | CONFIGS[config]
    )[0]


def loss_of(model, step):
    return model(gradient((8, 96), step).to(next(model.parameters()).dtype)).square().mean()


def fit(engine, steps):
    import deepspeed

    for step in steps:
        engine.backward(loss_of(engine, step))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return [param.detach().clone() for param in engine.parameters()]


def _trains_and_resumes(config, rule, folder, options):
    plain = build(model := network(), rule, **options)
    for step in range(5):
        plain.zero_grad()
        loss_of(model, step).backward()
        plain.step()
    first, second = (engine_for(config, rule, **options) for _ in range(2))
    fit(first, range(3))
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    unbroken = fit(first, range(3, 5))
    assert_equal(fit(second, range(3, 5)), unbroken)
    tolerance = 0.15 if "bf16" in config or options.get("state_format") == "bf16" else 1e-4
    assert_follows(unbroken, list(model.parameters()), network().parameters(), tolerance, flips=5e-3)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("config", "rule", "options"),
    [
        *((config, "AdamW", {}) for config in FLAT),
        ("stage 2", "Lion", {}),
        ("stage 3", "AdEMAMix", {"state_format": "bf16"}),
        ("no ZeRO", "Lamb", {"state_format": "8bit"}),
        ("bf16, no ZeRO", "Lamb", {"lr": 0.05}),
    ],
)
def test_training_equals_one_process_and_resumes(ranks, config, rule, options, tmp_path):
    ranks[2].run(_trains_and_resumes, config, rule, tmp_path, options)


def _refused(config):
    for rule, options, message in [
        ("Muon", {}, "matrix products"),
        ("Lamb", {}, "norms"),
        ("Adafactor", {}, "norms"),
        ("Prodigy", {}, "step size"),
        ("ScheduleFreeAdamW", {}, r"eval\(\)"),
        ("Lion", {"max_grad_norm": 1.0}, "gradient_clipping"),
        ("AdamW", {"state_format": "8bit"}, 'state_format="bf16"'),
    ]:
        with pytest.raises(ValueError, match=f"DeepSpeed.*{message}"):
            fit(engine := engine_for(config, rule, **options), [0])
        assert not any(engine.optimizer.optimizer.state.values())


@pytest.mark.parametrize("config", FLAT)
def test_what_needs_whole_tensors_is_refused_before_any_group_steps(ranks, config):
    ranks[2].run(_refused, config)


def _averaging_a_copy():
    with pytest.raises(ValueError, match=r"DeepSpeed.*eval\(\)"):
        fit(engine_for("bf16, no ZeRO", "ScheduleFreeAdamW"), [0])


def test_schedule_free_is_refused_wherever_it_would_average_a_copy_of_the_weights(ranks):
    ranks[2].run(_averaging_a_copy)


def _by_type(config, block, folder):
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(folder), "job_name": "log"}}
    settings = {"optimizer": block, **monitor}
    plain = ravine.from_config(settings | {"train_micro_batch_size_per_gpu": 8}, model := network())
    for step in range(5):
        plain.zero_grad()
        loss_of(model, step).backward()
        plain.step()
    first, second = (engine_for(config, None, settings) for _ in range(2))
    fit(first, range(3))
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    unbroken = fit(first, range(3, 5))
    assert_equal(fit(second, range(3, 5)), unbroken)
    assert_follows(unbroken, list(model.parameters()), network().parameters(), 1e-4, flips=5e-3)


@pytest.mark.parametrize(
    ("config", "block"),
    [
        ("stage 2", {"type": "ravine_lion", "params": {"lr": 2e-3, "weight_decay": 0.1}}),
        ("no ZeRO", {"type": "ravine_muon8bit", "params": {"lr": 2e-3}}),
    ],
)
def test_a_type_in_the_config_trains_logs_and_resumes(ranks, config, block, tmp_path):
    ranks[2].run(_by_type, config, block, tmp_path)
    assert (tmp_path / "log/Train_Samples_effective_lr.csv").read_text().splitlines()[-1].endswith(",0.002")
    assert (tmp_path / "log/Train_Samples_grad_norm.csv").exists() == (config == "stage 2")


@pytest.mark.parametrize("options", [{}, {"adam_w_mode": False}, {"weight_decay": 0.2, "betas": [0.8, 0.9]}])
def test_its_adam_is_read_as_it_builds_it(ranks, options, tmp_path):
    block = {"type": "Adam", "params": {"lr": 2e-3, "torch_adam": True, **options}}
    ranks[1].run(_by_type, "no ZeRO", block, tmp_path)
