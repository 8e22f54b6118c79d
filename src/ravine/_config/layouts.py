"""Where each tool's config keeps the optimizer's settings, as one table a tool."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ravine._optimizer.options import NON_NEGATIVE, Parser


@dataclass(frozen=True)
class OptionKey:
    """A config key that sets `option`, for those rules that have the argument `needs`."""

    option: str
    needs: str
    convert: Parser = lambda name, value: value
    # What the key sets for the other rules.
    otherwise: "OptionKey | None" = None


@dataclass(frozen=True)
class Layout:
    name_keys: tuple[str, ...]
    lr_key: str
    default_name: str
    default_lr: float | None
    # Keys that only this tool has.
    marks: frozenset[str]
    # Holds options as a mapping, a list of `key=value` or one string.
    args_key: str | None = None
    # A later key overrides an earlier one that sets the same option.
    option_keys: Mapping[str, OptionKey] = field(default_factory=dict)
    # Keys of the tool's scheduler that a rule with a schedule of its own reads too.
    schedule_keys: Mapping[str, OptionKey] = field(default_factory=dict)
    # Switches that stand for a name.
    name_flags: Mapping[str, str] = field(default_factory=dict)
    # Keys that give a part of a diffusion model its own lr.
    part_lr_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Holds command-line arguments, which override the other keys.
    command_line_key: str | None = None
    # The name and all options stand together in one mapping, under one of `name_keys`.
    one_block: bool = False
    # Keys may stand in any section, not only beside the name.
    spread: bool = True
    # The tool merges all sections into one, so a key beside the name has no precedence.
    merges_sections: bool = False
    # Trainer's two groups: with decay, and biases and norms without.
    no_decay: bool = False


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _whole_steps(name: str, value: Any) -> int:
    """Below 1, Trainer's warm-up is a share of the run, which only its scheduler can apply."""
    return int(NON_NEGATIVE(name, value))


def _zero_means_off(name: str, value: Any) -> float | None:
    return NON_NEGATIVE(name, value) or None


_ADAM_BETAS = {
    f"adam_{beta}": OptionKey(beta, "betas", otherwise=OptionKey(beta, "adamw_betas"))
    for beta in ("beta1", "beta2")
}

LAYOUTS: Mapping[str, Layout] = {
    "ai-toolkit": Layout(
        name_keys=("optimizer",),
        lr_key="lr",
        default_name="adamw",
        default_lr=1e-6,
        args_key="optimizer_params",
        part_lr_keys={"text_encoder": ("text_encoder_lr",), "unet": ("unet_lr",)},
        spread=False,
        marks=_words(
            "job process optimizer_params noise_scheduler train_unet training_folder lr_scheduler_params "
            "ema_config content_or_style"
        ),
    ),
    "kohya": Layout(
        # The second is the GUI's.
        name_keys=("optimizer_type", "optimizer"),
        lr_key="learning_rate",
        default_name="AdamW",
        default_lr=2e-6,
        args_key="optimizer_args",
        name_flags={"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"},
        part_lr_keys={
            "text_encoder": ("text_encoder_lr", "learning_rate_te", "learning_rate_te1", "learning_rate_te2"),
            "unet": ("unet_lr",),
        },
        command_line_key="additional_parameters",
        merges_sections=True,
        marks=_words(
            "optimizer_type optimizer_args use_8bit_adam use_lion_optimizer network_module network_dim "
            "network_alpha train_data_dir max_train_steps max_train_epochs lr_warmup save_model_as "
            "pretrained_model_name_or_path save_every_n_epochs lr_scheduler_num_cycles"
        ),
    ),
    "transformers": Layout(
        # The second is Axolotl's, which hands it to Trainer.
        name_keys=("optim", "optimizer"),
        lr_key="learning_rate",
        default_name="adamw_torch_fused",
        default_lr=5e-5,
        args_key="optim_args",
        name_flags={"adafactor": "adafactor"},
        option_keys={
            **_ADAM_BETAS,
            "adam_epsilon": OptionKey("eps", "betas", otherwise=OptionKey("adamw_eps", "adamw_eps")),
            "weight_decay": OptionKey("weight_decay", "weight_decay"),
        },
        schedule_keys={"warmup_steps": OptionKey("warmup_steps", "warmup_steps", _whole_steps)},
        no_decay=True,
        marks=_words(
            "optim_args adam_epsilon per_device_train_batch_size num_train_epochs model_name_or_path "
            "max_steps logging_steps save_steps save_strategy eval_strategy evaluation_strategy report_to "
            "save_total_limit do_train base_model micro_batch_size sequence_len"
        ),
    ),
    "llm-foundry": Layout(
        # The second is Composer's, up to 2022.
        name_keys=("optimizer", "optimizers"),
        lr_key="lr",
        default_name="decoupled_adamw",
        default_lr=None,
        one_block=True,
        marks=_words("max_duration global_train_batch_size device_train_microbatch_size train_loader"),
    ),
    "opennmt": Layout(
        name_keys=("optim",),
        lr_key="learning_rate",
        default_name="sgd",
        default_lr=1.0,
        option_keys={
            **_ADAM_BETAS,
            "adagrad_accumulator_init": OptionKey("initial_accumulator_value", "initial_accumulator_value"),
            "lamb_beta1": OptionKey("beta1", "variant"),
            "lamb_beta2": OptionKey("beta2", "variant"),
            "lamb_eps": OptionKey("eps", "variant"),
            "lamb_wd": OptionKey("weight_decay", "variant"),
            # OpenNMT-py clips inside its optimizer; the other tools do so in their training loop.
            "max_grad_norm": OptionKey("max_grad_norm", "max_grad_norm", _zero_means_off),
        },
        marks=_words(
            "save_model save_data src_vocab tgt_vocab train_steps valid_steps save_checkpoint_steps "
            "decay_method accum_count batch_type gpu_ranks encoder_type decoder_type param_init "
            "learning_rate_decay start_decay_steps adagrad_accumulator_init lamb_beta1 lamb_beta2 lamb_eps "
            "lamb_wd"
        ),
    ),
}
