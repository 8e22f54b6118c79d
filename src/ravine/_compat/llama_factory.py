"""LLaMA-Factory, which takes Trainer's arguments and has switches that override them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from ravine._compat.transformers.config import Transformers, undecayed
from ravine._config.choices import Choice
from ravine._config.grouping import Group, require_module, sort_into
from ravine._config.sections import View
from ravine._config.tool import TrainingConfig, words
from ravine._optimizer.options import NON_NEGATIVE

_8BIT = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit")
# By the end of the key: the option, and LLaMA-Factory's default.
_PROJECTION: dict[str, tuple[str, Any]] = {
    "target": ("target_modules", "all"),
    "rank": ("rank", 16),
    "update_interval": ("update_proj_gap", 200),
    "proj_type": ("proj_type", "std"),
}
_LOW_RANK: dict[str, dict[str, tuple[str, Any]]] = {
    "galore": {"scale": ("scale", 2.0)},
    "apollo": {
        "scale": ("scale", 32.0),
        "proj": ("proj", "random"),
        "scale_type": ("scale_type", "channel"),
        "scale_front": ("scale_front", False),
    },
}


class LlamaFactory(Transformers):
    name = "llama-factory"
    name_flags: ClassVar = {**Transformers.name_flags, "use_muon": "muon"}
    lacking_keys: ClassVar = {
        **dict.fromkeys(["galore_layerwise", "apollo_layerwise"], "a step in the backward pass"),
        "use_badam": "BAdam",
        "use_adam_mini": "Adam-mini",
    }
    needs_one_of = words("stage finetuning_type cutoff_len plot_loss use_muon use_galore use_apollo").union(
        lacking_keys
    )
    hints = Transformers.hints | needs_one_of
    lora_keys = words("lora_rank lora_target")

    def choose(self, view: View, name: str, **overrides: Any) -> Choice:
        if view.flag("use_muon"):
            betas = {"beta1": view.get("adam_beta1") or 0.9, "beta2": view.get("adam_beta2") or 0.999}
            overrides |= {"adjust_lr_fn": "match_rms_adamw", **betas}
        for rule, defaults in _LOW_RANK.items():
            if view.flag(f"use_{rule}"):
                # It builds the rule in the place of `optim`, from which it takes only the precision.
                if name not in (self.default_name, "adamw_torch", *_8BIT * (rule == "galore")) or view.flag(
                    "use_muon"
                ):
                    raise ValueError(f"ravine has use_{rule} only with optim: adamw_torch, not {name!r}.")
                stated = {
                    option: view.first(f"{rule}_{key}", default=default)
                    for key, (option, default) in (_PROJECTION | defaults).items()
                }
                options = {"eps": view.get("adam_epsilon") or 1e-8} | stated | overrides
                return super().choose(view, rule + "8bit" * (name in _8BIT), **options)
        return super().choose(view, name, **overrides)

    def read(self, view: View) -> TrainingConfig:
        config = super().read(view)
        ratio = NON_NEGATIVE("loraplus_lr_ratio", view.get("loraplus_lr_ratio") or 0)
        if ratio and view.flag("use_muon"):
            raise ValueError("With loraplus_lr_ratio, LLaMA-Factory drops use_muon. Keep one.")
        if ratio and "lr" in config.options:
            embedding = NON_NEGATIVE("loraplus_lr_embedding", view.get("loraplus_lr_embedding") or 1e-6)
            return replace(config, details={"loraplus": (config.options["lr"] * ratio, embedding)})
        return replace(config, details={"use_muon": True} if view.flag("use_muon") else {})

    def groups(self, config: TrainingConfig, params: Any) -> tuple[list[Group] | None, Sequence[str]]:
        if not config.details:
            return super().groups(config, params)
        model = require_module(params, "use_muon or LoRA+")
        if "use_muon" in config.details:  # with decay on everything

            def by_rule(name: str, param: Tensor) -> int | None:
                is_hidden = param.ndim == 2 and "embed" not in name and "lm_head" not in name
                return (not is_hidden) if param.requires_grad else None

            return sort_into(model, [{"use_muon": True}, {"use_muon": False}], by_rule), ()
        (faster, embedding), spared = config.details["loraplus"], undecayed(model)

        def by_factor(name: str, param: Tensor) -> int | None:
            is_faster = "lora_B" in name or param.ndim == 1
            place = 3 if "lora_embedding_B" in name else 1 + (param in spared) if is_faster else 0
            return place if param.requires_grad else None

        options: list[Group] = [{}, {"lr": faster}, {"lr": faster, "weight_decay": 0.0}, {"lr": embedding}]
        return sort_into(model, options, by_factor), ()
