"""transformers' Trainer, through save and resume."""

import pytest
import torch
from language_model import ON_CPU, logged, tiny_gpt, token_dataset, weights
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import ravine

SETTINGS = {
    "learning_rate": 2e-3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-6,
    "weight_decay": 0.3,
}


def arguments(folder, **changes):
    defaults = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4, "warmup_steps": 2}
    return TrainingArguments(folder, **ON_CPU | SETTINGS | defaults | changes)


def run(args, name=None, resume=None, model=None, options=None, optimizer=None, **extra):
    model = model or tiny_gpt()
    optimizer = optimizer or (name and ravine.for_trainer(name, model, args, **options or {}))
    dataset = token_dataset()
    trainer = Trainer(
        model, args, train_dataset=dataset, eval_dataset=dataset, optimizers=(optimizer, None), **extra
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def assert_same_run(trainer, expected):
    moved = (weights(expected.model) - weights(tiny_gpt())).norm()
    assert (weights(trainer.model) - weights(expected.model)).norm() < 1e-3 * moved


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("adamw_torch", {}),
        ("adafactor", {}),
        ("sgd", {"optim_args": "momentum=0.9, nesterov=true"}),
        ("schedule_free_adamw", {"optim_args": "r=0.5", "eval_strategy": "steps", "eval_steps": 3}),
    ],
)
def test_trains_as_trainers_own_optimizer_of_that_name(name, changes, tmp_path):
    args = arguments(tmp_path, optim=name, save_strategy="no", **changes)
    # In fp32, Adafactor blows up the rounding noise that is the whole gradient of attention's key bias.
    assert_same_run(run(args, name, model=tiny_gpt().double()), run(args, model=tiny_gpt().double()))


def test_takes_over_a_run_that_trainers_adamw_began(tmp_path):
    expected = run(arguments(tmp_path / "torch"))
    assert_same_run(run(arguments(tmp_path / "ravine"), "adamw", tmp_path / "torch/checkpoint-3"), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lion8bit", {}),
        ("lamb", {}),
        ("prodigy", {"lr": 1.0, "d0": 1e-3}),
        ("muon", {}),
        ("ademamix4bit", {}),
    ],
)
def test_resumes_bit_for_bit(name, options, tmp_path):
    whole = run(arguments(tmp_path / "whole"), name, options=options)
    resumed = run(arguments(tmp_path / "resumed"), name, tmp_path / "whole/checkpoint-3", options=options)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert logged(whole, "loss")[-1] < logged(whole, "loss")[0]


@pytest.mark.parametrize("evaluate", [{}, {"eval_strategy": "steps", "eval_steps": 3}], ids=["train", "eval"])
def test_schedule_free_resumes_from_the_saved_average(evaluate, tmp_path):
    whole = run(arguments(tmp_path / "whole", **evaluate), "schedule_free_adamw")
    saved = torch.load(tmp_path / "whole/checkpoint-3/optimizer.pt", weights_only=True)
    assert not saved["param_groups"][0]["train_mode"]
    args = arguments(tmp_path / "resumed", **evaluate)
    resumed = run(args, "schedule_free_adamw", tmp_path / "whole/checkpoint-3")
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("rule", [ravine.Lion, ravine.Lamb, ravine.Adafactor, ravine.Muon, ravine.Prodigy])
def test_the_classes_work_as_optimizer_cls_and_kwargs(rule, tmp_path):
    def run_class(folder, resume=None):
        model = tiny_gpt()
        # Trainer passes the value of "model" in place of its groups, and Muon routes layers by the module.
        options = {"model": model} if rule is ravine.Muon else {"state_format": "8bit"}
        return run(
            arguments(tmp_path / folder), None, resume, model, optimizer_cls_and_kwargs=(rule, options)
        )

    whole, resumed = run_class("whole"), run_class("resumed", tmp_path / "whole/checkpoint-3")
    assert type(whole.optimizer.optimizer) is rule
    assert not torch.equal(weights(whole.model), weights(tiny_gpt()))
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_prodigy_reports_the_step_size_behind_trainers_multiplier(tmp_path):
    args = arguments(tmp_path, learning_rate=0.5, lr_scheduler_type="constant", save_strategy="no")
    optimizer = run(args, "prodigy").optimizer.optimizer
    assert optimizer.param_groups[0]["d"] > 1e-6
    assert optimizer.effective_lr() == pytest.approx([0.5 * optimizer.param_groups[0]["d"]] * 2)


def test_groups_equal_trainers_own(tmp_path):
    shape = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    for model in (
        tiny_gpt(),
        LlamaForCausalLM(LlamaConfig(**shape, num_hidden_layers=1, attention_bias=True)),
    ):
        model.get_input_embeddings().requires_grad_(False)
        args = arguments(tmp_path)
        optimizers = ravine.for_trainer("lion", model, args), Trainer(model, args).create_optimizer()
        ours, theirs = (
            [(list(map(id, group["params"])), group["weight_decay"]) for group in each.param_groups]
            for each in optimizers
        )
        assert ours == theirs


def test_options_override_the_arguments(tmp_path):
    args = arguments(tmp_path)
    decayed, spared = ravine.for_trainer("lion", tiny_gpt(), args).param_groups
    assert (decayed["lr"], decayed["betas"], decayed["weight_decay"]) == (2e-3, (0.8, 0.95), 0.3)
    decayed, spared = ravine.for_trainer(
        "lion", tiny_gpt(), args, betas=(0.9, 0.99), weight_decay=1
    ).param_groups
    assert (decayed["betas"], decayed["weight_decay"], spared["weight_decay"]) == ((0.9, 0.99), 1, 0)


def test_refuses_what_trainer_would_ignore(tmp_path):
    with pytest.raises(ValueError, match="lion has no option 'momentum'"):
        ravine.for_trainer("lion", tiny_gpt(), arguments(tmp_path, optim_args="momentum=0.9"))
    with pytest.raises(TypeError, match="TrainingArguments"):
        ravine.for_trainer("lion", tiny_gpt(), {"learning_rate": 1e-4})


def test_stepping_in_backward_trains_alike_but_refuses_trainers_clipping(tmp_path):
    def in_backward(args):
        optimizer = ravine.for_trainer("adamw", model := tiny_gpt(), args)
        optimizer.step_in_backward()
        return run(args, model=model, optimizer=optimizer)

    unclipped = arguments(tmp_path, max_grad_norm=0, save_strategy="no")
    assert torch.equal(weights(in_backward(unclipped).model), weights(run(unclipped, "adamw").model))
    with pytest.raises(RuntimeError, match="max_grad_norm=0"):
        in_backward(arguments(tmp_path))
