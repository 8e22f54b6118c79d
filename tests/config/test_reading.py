"""Whole configs to the record of what they ask for."""

import json
import tomllib

import pytest
import yaml
from config_support import SAMPLES
from omegaconf import OmegaConf

import ravine
from ravine._config.reading import read_config
from ravine._config.tool import RunPlan

EXPECTED = {
    "ai_toolkit.yaml": (
        "ai-toolkit",
        ravine.AdamW,
        {"lr": 2e-4, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 1e-4, "state_format": "8bit"},
        RunPlan("constant", has_warmup=False, max_grad_norm=1, steps=2500, batch_size=8),
    ),
    "kohya.toml": (
        "kohya",
        ravine.Lion,
        {"lr": 3e-5, "betas": (0.9, 0.95), "weight_decay": 0.1, "state_format": "8bit"},
        RunPlan("cosine", 100, has_warmup=True, max_grad_norm=1, steps=1600, batch_size=4),
    ),
    "kohya_gui.json": (
        "kohya",
        ravine.Prodigy,
        {"lr": 1, "betas": (0.9, 0.99), "weight_decay": 0.01, "d_coef": 2}
        | {"decouple": True, "use_bias_correction": True},
        RunPlan("cosine", None, 0.1, True, max_grad_norm=1, epochs=10, batch_size=2),
    ),
    "trainer.yaml": (
        "transformers",
        ravine.AdEMAMix,
        {"lr": 2e-5, "betas": (0.9, 0.95, 0.999), "eps": 1e-7, "alpha": 3, "weight_decay": 0.05}
        | {"state_format": "8bit"},
        RunPlan("cosine", None, 0.03, True, max_grad_norm=1, epochs=3, batch_size=16),
    ),
    "llm_foundry.yaml": (
        "llm-foundry",
        ravine.Lion,
        {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 1e-6, "decay_scaling": "schedule"},
        RunPlan("cosine_with_warmup", 100, None, True, max_grad_norm=1, steps=4800, batch_size=256),
    ),
    "mcli.yaml": (
        "llm-foundry",
        ravine.AdamW,
        {"lr": 6e-4, "betas": (0.9, 0.95), "eps": 1e-7, "weight_decay": 2e-5, "decay_scaling": "schedule"},
        RunPlan("linear_decay_with_warmup", None, 0.06, True, max_grad_norm=0, epochs=2),
    ),
    "composer.yaml": (
        "llm-foundry",
        ravine.Lamb,
        {"lr": 6e-3, "betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 0.01, "variant": "cybertronai"}
        | {"max_weight_norm": 5, "bias_correction": True, "outer_correction": True},
        RunPlan("linear_decay_with_warmup", None, 0.1, True, max_grad_norm=0, epochs=7, batch_size=4096),
    ),
    "opennmt.yaml": (
        "opennmt",
        ravine.Adam,
        {"lr": 2, "betas": (0.9, 0.998), "max_grad_norm": None},
        RunPlan("noam", 10000, None, True, 0, 100000, batch_size=16384, peak_lr_scale=1 / 1600),
    ),
}


def parsed(name):
    parse = {"toml": tomllib.loads, "json": json.loads, "yaml": yaml.safe_load}[name.rpartition(".")[2]]
    return parse((SAMPLES / name).read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_each_tools_sample(name):
    config = read_config(SAMPLES / name)
    assert (config.dialect, config.rule, config.options, config.run) == EXPECTED[name]
    assert config.notices == ()


@pytest.mark.parametrize("name", EXPECTED)
def test_the_container_does_not_matter(name, tmp_path):
    expected, mapping = read_config(SAMPLES / name), parsed(name)
    (tmp_path / "config.json").write_text(json.dumps(mapping))
    for source in (mapping, OmegaConf.create(mapping), str(tmp_path / "config.json")):
        assert read_config(source) == expected
    assert read_config(mapping, expected.dialect.upper()) == expected
    assert mapping == parsed(name)


def test_the_record_says_where_the_settings_stand():
    config = read_config(SAMPLES / "ai_toolkit.yaml")
    assert config.path == ("config", "process", 0, "train")
    assert config.section is config.document["config"]["process"][0]["train"]
    assert config.values["amsgrad"] is False


LION = {"lr": 3e-5, "betas": (0.9, 0.95), "weight_decay": 0.1}


@pytest.mark.parametrize(
    "arguments",
    [
        ["weight_decay=0.1", "betas=0.9,0.95"],
        ["weight_decay=.1 betas=(0.9, 0.95)", ""],
        "weight_decay=1e-1 betas=0.9,0.95",
        '"weight_decay=0.1", "betas=[0.9,0.95]"',
        "--optimizer_args 'weight_decay=0.1' \\\n 'betas=0.9, 0.95'",
        "weight_decay = 0.1, betas = 0.9, 0.95,",
        '["weight_decay=0.1", "betas=0.9,0.95"]',
        "\u201cweight_decay=0.1\u201d\u00a0\u201cbetas=0.9,0.95\u201d",
        {"weight_decay": "0.1", "betas": "0.9,0.95"},
    ],
)
def test_argument_strings_as_people_type_them(arguments):
    assert (
        read_config({"optimizer_type": "Lion", "learning_rate": 3e-5, "optimizer_args": arguments}).options
        == LION
    )


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        (
            "ai-toolkit",
            "{optimizer: lion, lr: 3e-5, optimizer_params: {weight_decay: 0.1, betas: [.9, .95]}}",
        ),
        ("kohya", "{use_lion_optimizer: true, learning_rate: 3e-5, optimizer_args: [ARGS]}"),
        ("kohya", "{optimizer: {optimizer_type: Lion, optimizer_args: [ARGS]}, run: {learning_rate: 3e-5}}"),
        ("kohya", "{--optimizer_type: Lion, --learning-rate: 3e-5, --optimizer_args: [ARGS]}"),
        (
            "kohya",
            "{optimizer_args: {args: {optimizer_type: Lion, learning_rate: 3e-5, optimizer_args: [ARGS]}}}",
        ),
        ("kohya", "{optimizer_type: ravine.Lion, learning_rate: 1, unet_lr: 3e-5, optimizer_args: [ARGS]}"),
        (
            "kohya",
            "{optimizer: AdamW, learning_rate: 3e-5, optimizer_args: '', unet_lr: 0, text_encoder_lr: 0,"
            " additional_parameters: '--optimizer_type=Lion --optimizer_args ARGS --xformers'}",
        ),
        (
            "transformers",
            "{training_args: {optim: lion, learning_rate: 3e-5, adam_beta2: 0.95, weight_decay: 0.1,"
            " adam_epsilon: 1e-8, deepspeed: {zero_optimization: {stage: 2}}}}",
        ),
        (
            "axolotl",
            "{base_model: gpt2, optimizer: lion, learning_rate: 3e-5, weight_decay: null,"
            " optim_args: {weight_decay: 0.1, beta2: 0.95}}",
        ),
        ("llm-foundry", "{name: lion, lr: 3e-5, betas: '0.9, 0.95', weight_decay: 0.1}"),
        ("llm-foundry", "{optimizer: [{lion: {lr: 3e-5, betas: [0.9, 0.95], weight_decay: 0.1}}]}"),
        (
            "llm-foundry",
            "{optimizer: '${variables.optimizer}',"
            " variables: {optimizer: {name: lion, lr: 3e-5, betas: [0.9, 0.95], weight_decay: 0.1}}}",
        ),
    ],
)
def test_settings_are_found_wherever_the_tool_puts_them(dialect, text):
    config = read_config(yaml.safe_load(text.replace("ARGS", '"weight_decay=0.1", "betas=0.9,0.95"')))
    assert (config.dialect, config.rule, config.options) == (dialect, ravine.Lion, LION)


@pytest.mark.parametrize(
    ("text", "dialect", "rule", "lr"),
    [
        ("{job: extension, config: {process: [{train: {steps: 10}}]}}", "ai-toolkit", ravine.AdamW, 1e-6),
        ("{network_module: networks.lora}", "kohya", ravine.AdamW, 2e-6),
        ("{num_train_epochs: 1, weight_decay: 0.1}", "transformers", ravine.AdamW, 5e-5),
        ("{num_train_epochs: 1, adafactor: true}", "transformers", ravine.Adafactor, 5e-5),
        ("{train_steps: 10}", "opennmt", ravine.SGD, 1.0),
        ("{optim: adamw_torch}", "transformers", ravine.AdamW, 5e-5),
        ("{optim: adam, learning_rate: 0.001}", "opennmt", ravine.Adam, 1e-3),
        ("{optimizer: adamw8bit, lr: 1e-4}", "ai-toolkit", ravine.AdamW, 1e-4),
        ("{optimizer: AdamW, learning_rate: 1e-4}", "kohya", ravine.AdamW, 1e-4),
        ("{optimizers: {sgd: null}}", "llm-foundry", ravine.SGD, 1e-3),
    ],
)
def test_short_configs_get_their_tools_defaults(text, dialect, rule, lr):
    config = read_config(yaml.safe_load(text))
    assert (config.dialect, config.rule, config.values["lr"]) == (dialect, rule, lr)


def test_opennmts_lamb_keys():
    text = "{optim: lamb, learning_rate: 0.01, lamb_beta2: 0.99, lamb_wd: 0.02, max_grad_norm: 2}"
    assert read_config(yaml.safe_load(text)).options == {
        **{"variant": "opennmt", "lr": 0.01, "betas": (0.9, 0.99)},
        **{"weight_decay": 0.02, "max_grad_norm": 2},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "{optim: sgd, learning_rate: 0.1}",
            "ambiguous.*'optim'.*dialect='transformers' or dialect='opennmt'",
        ),
        (
            "{optim: sgd, train_steps: 1, num_train_epochs: 1}",
            "num_train_epochs of transformers and train_steps of opennmt",
        ),
        ("{optim: sgd, optimizer_type: Lion}", "under optim and optimizer_type"),
        ("{optimizer_type: Lion, use_8bit_adam: true}", "optimizer_type says 'Lion' but use_8bit_adam"),
        (
            "{a: {optimizer_type: Lion, learning_rate: 1}, b: {learning_rate: 2}}",
            r"a\.learning_rate is 1 but b\.learning_rate is 2",
        ),
        (
            "{job: x, process: [{train: {optimizer: adam}}, {train: {optimizer: lion}}]}",
            r"process\[0\]\.train and process\[1\]\.train",
        ),
        (
            "{optim: adamw_torch, weight_decay: 0.1, optim_args: weight_decay=0.2}",
            "weight_decay is ambiguous",
        ),
        ("{optimizer_type: Lion, optimizer_args: lr=1 lr=2}", "given twice"),
        ("{optimizer_type: Lion, optimizer_args: [caution]}", "'caution' where key=value"),
        ("{optimizer_type: Lion, optimizer_args: 'weight_decay=0,1'}", "weight_decay must be one number"),
        ("{optimizer_type: Lion, optimizer_args: weight_decay=2*3}", "weight_decay must be one number"),
        ("{optimizer_type: Lion, optimizer_params: {betas: [0, 0]}}", "Rename it to optimizer_args"),
        ("{optimizer_type: Lion, unet_lr: .nan}", "unet_lr must be one number"),
        ("{optimizer_type: Lion, lr: 1e-4}", "has 'lr' but no 'learning_rate'"),
        ("{optimizer_type: Lion, learnig_rate: 1e-4}", "has 'learnig_rate' but no 'learning_rate'"),
        ("{optim: adamw_torch, optim_args: rank=8}", "no option 'rank'"),
        ("{optimizer: {name: lion, lr: '${oc.env:LR}'}}", r"optimizer\.lr.*resolver"),
        ("{optimizer: {lr: 1e-4, eps: 1}}", "does not name one optimizer"),
        ("{optimizers: [{sgd: {}}, {adam: {}}]}", "lists 2 optimizers"),
        ("{optimizer: {name: lion, param_groups: [{lr: 1}]}}", "needs a param_str_match"),
        ("{optimizer: {name: lion, param_groups: [{param_str_match: a, rl: 1}]}}", "no option 'rl'"),
        ("{optimizer: {name: lion, disable_grad: '*.bias'}}", "not a regular expression"),
        ("{model: {name: mpt}}", "no optimizer settings"),
        ("{learning_rate: 1e-4}", "name the tool with dialect="),
    ],
)
def test_an_unclear_config_says_what_is_unclear(text, message):
    with pytest.raises(ValueError, match=message):
        read_config(yaml.safe_load(text))


def test_a_wrong_dialect_does_not_fall_back_to_its_default_optimizer():
    with pytest.raises(ValueError, match="as kohya does, not as transformers does"):
        read_config({"optimizer_type": "Lion", "learning_rate": 1e-4}, "transformers")


def test_a_dialect_settles_an_ambiguous_config():
    config = {"optim": "adagrad", "learning_rate": 0.1, "weight_decay": 0.2}
    assert read_config(config, "transformers").values["weight_decay"] == 0.2
    as_opennmt = read_config(config, "opennmt")
    assert as_opennmt.values["weight_decay"] == 0
    assert "weight_decay has no effect" in str(*as_opennmt.notices)
