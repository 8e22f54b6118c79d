"""transformers' Trainer, and TRL's trainers, which are built on it."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from ravine._compat.packages import ADAFACTOR, TORCHAO_ADAMW, bnb
from ravine._config.flat import ADAM_BETAS, ADAM_EPSILON, WEIGHT_DECAY, FlatTool, OptionKey
from ravine._config.grouping import Group, owned_by, require_module, sort_into
from ravine._config.names import RECIPES, is_ravines
from ravine._config.recipes import Dialect, choice, implementation_detail, switch
from ravine._config.sections import View, count, number
from ravine._config.tool import RunPlan, TrainingConfig, batch_size, warmup, word, words
from ravine._optimizer.options import NON_NEGATIVE

_TRAINER_LION = RECIPES["lion"].using(betas=(0.9, 0.999))
_DTYPE = choice({"float32": {"state_format": "fp32"}, "bfloat16": {"state_format": "bf16"}})

NAMES = Dialect(
    {
        **dict.fromkeys(["adamw_torch", "adamw_torch_fused"], RECIPES["adamw"]),
        **dict.fromkeys(["adamw_torch_xla", "adamw_torch_npu_fused"], RECIPES["adamw"]),
        "adafactor": ADAFACTOR,
        "sgd": RECIPES["sgd"],
        **{name: RECIPES[name] for name in ("adagrad", "rmsprop")},
        **dict.fromkeys(["rmsprop_bnb", "rmsprop_bnb_32bit"], bnb(RECIPES["rmsprop"], "fp32")),
        "rmsprop_bnb_8bit": bnb(RECIPES["rmsprop"], "8bit"),
        "stable_adamw": RECIPES["stable_adamw"].using(betas=(0.9, 0.999), eps=1e-8),
        **dict.fromkeys(["adamw_bnb_8bit", "adamw_8bit"], bnb(RECIPES["adamw"], "8bit")),
        "paged_adamw_8bit": bnb(RECIPES["adamw"], "8bit", paged=True),
        "paged_adamw_32bit": bnb(RECIPES["adamw"], "fp32", paged=True),
        "lion_8bit": bnb(_TRAINER_LION, "8bit"),
        "lion_32bit": bnb(_TRAINER_LION, "fp32"),
        "paged_lion_8bit": bnb(_TRAINER_LION, "8bit", paged=True),
        "paged_lion_32bit": bnb(_TRAINER_LION, "fp32", paged=True),
        "ademamix": RECIPES["ademamix"],
        "ademamix_8bit": bnb(RECIPES["ademamix"], "8bit"),
        "paged_ademamix_8bit": bnb(RECIPES["ademamix"], "8bit", paged=True),
        "paged_ademamix_32bit": bnb(RECIPES["ademamix"], "fp32", paged=True),
        "adamw_torch_8bit": TORCHAO_ADAMW.using(state_format="8bit"),
        "adamw_torch_4bit": TORCHAO_ADAMW.using(state_format="4bit"),
        "adamw_anyprecision": RECIPES["adamw"]
        .using(state_format="fp32")
        .translating(
            use_kahan_summation=switch(on={"weight_rounding": "compensated"}, off={}),
            momentum_dtype=_DTYPE,
            variance_dtype=_DTYPE,
            compensation_buffer_dtype=implementation_detail,
        ),
        "galore_adamw": RECIPES["galore"],
        "galore_adamw_8bit": RECIPES["galore"].using(state_format="8bit", eps=1e-8),
        "apollo_adamw": RECIPES["apollo"].using(eps=1e-8),
        "schedule_free_adamw": RECIPES["schedule_free_adamw"],
    },
    lacking={
        "grokadamw": "adamw_torch",
        **dict.fromkeys(["schedule_free_radam", "schedule_free_sgd"], "schedule_free_adamw"),
        # These step in the backward pass, which a config cannot ask of ravine.
        **{f"{name}_layerwise": name for name in ("galore_adamw", "galore_adamw_8bit", "apollo_adamw")},
        **dict.fromkeys(["galore_adafactor", "galore_adafactor_layerwise", "adalomo"], "adafactor"),
        "lomo": "sgd",
    },
    options={"weight_decay": 0.0},
    separate_betas=True,
)

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.|_)norm(?:$|\.)")
# The default lr of each of TRL's trainers, by keys that show which one a config is for.
_TRL_LRS = (
    (words("center_rewards_coefficient"), 1e-4),
    (words("beta num_generations precompute_ref_log_probs max_prompt_length ref_model_init_kwargs"), 1e-6),
    (words("packing dataset_text_field assistant_only_loss completion_only_loss"), 2e-5),
)
_TRL_KEYS = words("dataset_name datasets use_peft lora_r loss_type")


def _whole_steps(name: str, value: Any) -> int:
    """Below 1, Trainer's warm-up is a share of the run, which only its scheduler can apply."""
    return int(NON_NEGATIVE(name, value))


def undecayed(model: nn.Module) -> set[Tensor]:
    norms = owned_by(model, lambda module: isinstance(module, nn.LayerNorm))
    return norms | {param for name, param in model.named_parameters() if _NO_DECAY.search(name.lower())}


def trainer_groups(model: nn.Module) -> list[Group]:
    """The trainable parameters with decay, then the biases and norms without."""
    spared = undecayed(model)
    return sort_into(
        model, [{}, {"weight_decay": 0.0}], lambda _, p: p in spared if p.requires_grad else None
    )


class Transformers(FlatTool):
    name = "transformers"
    names = NAMES
    # The second is Axolotl's, which hands it to Trainer.
    name_keys = ("optim", "optimizer")
    default_name = "adamw_torch_fused"
    default_lr: ClassVar[float | None] = 5e-5
    args_key = "optim_args"
    name_flags: ClassVar = {"adafactor": "adafactor"}
    option_keys: ClassVar = {
        **ADAM_BETAS,
        "adam_epsilon": ADAM_EPSILON,
        "weight_decay": WEIGHT_DECAY,
        "adam_weight_decay": WEIGHT_DECAY,
        "optim_target_modules": OptionKey("target_modules", "target_modules"),
    }
    schedule_keys: ClassVar = {"warmup_steps": OptionKey("warmup_steps", "warmup_steps", _whole_steps)}
    marks = words(
        "optim_args per_device_train_batch_size num_train_epochs save_strategy save_total_limit do_train "
        "lr_scheduler_type"
    )
    hints = words(
        "adam_epsilon adam_weight_decay model_name_or_path logging_steps save_steps eval_strategy "
        "evaluation_strategy"
    )
    lora_keys = words("lora_r")

    def read(self, view: View) -> TrainingConfig:
        config = super().read(view)
        inline = view.anchor.keys.get("deepspeed")
        if isinstance(inline, dict) and isinstance(block := inline.get("optimizer"), dict):
            options = block.get("params")
            follows = isinstance(options, dict) and all(value == "auto" for value in options.values())
            is_adamw = config.name.startswith("adamw_torch") and "state_format" not in config.options
            if not (follows and is_adamw and word(block.get("type")) == "adamw") or is_ravines(config.name):
                raise ValueError(
                    f"deepspeed.optimizer takes the place of {config.name!r}. Remove it, or pass the "
                    "deepspeed section alone."
                )
        return config

    def _default_lr(self, view: View) -> float:
        keys = {key for section in view.sections for key in section.keys}
        if type(self) is Transformers:
            if lrs := [lr for shown_by, lr in _TRL_LRS if keys & shown_by]:
                return lrs[0]
            if keys & _TRL_KEYS:
                raise ValueError(
                    "The config has no learning_rate, and does not show which trainer it is for: the default "
                    "is 5e-5 in Trainer, 2e-5 in TRL's SFT and 1e-6 in its DPO and GRPO. State it."
                )
        return super()._default_lr(view)

    def groups(self, config: TrainingConfig, params: Any) -> tuple[list[Group] | None, Sequence[str]]:
        if isinstance(params, nn.Module) or config.options.get("weight_decay"):
            return trainer_groups(require_module(params, "Sparing biases and norms from decay")), ()
        return None, ()

    def run_plan(self, view: View) -> RunPlan:
        return RunPlan(
            schedule=word(view.first("lr_scheduler_type", "lr_scheduler", default="linear")),
            **warmup(view.first("warmup_steps"), view.first("warmup_ratio")),
            max_grad_norm=number(view.first("max_grad_norm", default=1.0)),
            steps=count(view.first("max_steps")),
            epochs=number(view.first("num_train_epochs", "num_epochs")),
            batch_size=batch_size(
                view.first("per_device_train_batch_size", "micro_batch_size"),
                view.first("gradient_accumulation_steps"),
            ),
        )
