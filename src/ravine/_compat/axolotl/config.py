"""Axolotl, which hands most names to Trainer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ravine._compat.transformers.config import NAMES, Transformers, undecayed
from ravine._config.grouping import Group, require_module, sort_into
from ravine._config.names import RECIPES
from ravine._config.sections import View
from ravine._config.tool import TrainingConfig, words
from ravine._config.tree import readable
from ravine._optimizer.options import NON_NEGATIVE
from ravine._optimizer.registry import fold

_NAMES = replace(
    NAMES,
    recipes={
        **NAMES.recipes,
        "muon": RECIPES["muon"].using(adjust_lr_fn="match_rms_adamw", adamw_betas=(0.95, 0.95)),
        "came_pytorch": RECIPES["came"],
        "optimi_adamw": RECIPES["adamw"].using(betas=(0.9, 0.99), eps=1e-6, weight_rounding="compensated"),
    },
    lacking={
        **NAMES.lacking,
        **dict.fromkeys(["ao_adamw_fp8", "flash_adamw", "flash_adam", "q_galore_adamw8bit"], "adamw_8bit"),
        **dict.fromkeys(["adopt_adamw", "adamc"], "adamw_torch"),
        **dict.fromkeys(["dion", "sinkgd", "polora"], "muon"),
        **dict.fromkeys(["flash_sgd", "flash_sgdw"], "sgd"),
        "flash_lion": "lion_8bit",
    },
)


def _lr_groups(value: Any) -> list[tuple[list[str], float]]:
    entries = readable(value or [], ("lr_groups",))
    if not isinstance(entries, list) or not all(
        isinstance(each, dict) and isinstance(each.get("modules"), list) and "lr" in each for each in entries
    ):
        raise ValueError("lr_groups must be a list, each entry with a list of modules and an lr.")
    return [
        (list(map(str, each["modules"])), NON_NEGATIVE("lr in lr_groups", each["lr"])) for each in entries
    ]


class Axolotl(Transformers):
    name = "axolotl"
    names = _NAMES
    default_lr = None
    part_lr_keys = ("embedding_lr",)
    needs_one_of = words(
        "base_model sequence_len sample_packing saves_per_epoch embedding_lr_scale lr_groups"
    )
    hints = Transformers.hints | needs_one_of
    setup = "add ravine.AxolotlPlugin to `plugins`"

    def stated_options(self, view: View, name: str) -> dict[str, Any]:
        options = super().stated_options(view, name)
        if fold(name) == "camepytorch":
            eps = view.get("adam_epsilon") or 1e-30, view.get("adam_epsilon2") or 1e-16
            options = {"eps": eps, "beta3": view.get("adam_beta3") or 0.9999} | options
        return options

    def read(self, view: View) -> TrainingConfig:
        config = super().read(view)
        if "lr" not in config.options:
            return config
        lr, rates = config.options["lr"], self.stated_rates(view)
        ratio, scale = (
            NON_NEGATIVE(key, view.get(key) or 0) for key in ("loraplus_lr_ratio", "embedding_lr_scale")
        )
        lr_groups = _lr_groups(view.get("lr_groups"))
        if ratio and (rates or scale or lr_groups):
            raise ValueError(
                "With loraplus_lr_ratio, Axolotl drops embedding_lr and lr_groups. Keep one kind."
            )
        if ratio:
            embedding = NON_NEGATIVE("loraplus_lr_embedding", view.get("loraplus_lr_embedding") or 1e-6)
            notices = [UserWarning("With loraplus_lr_ratio, weight_decay has no effect, in axolotl or here.")]
            all_notices = (*config.notices, *(notices if config.options.get("weight_decay") else ()))
            return replace(config, details={"loraplus": (lr * ratio, embedding)}, notices=all_notices)
        if not (rates or scale or lr_groups):
            return config
        embedding = lr * scale or rates.get("embedding_lr", (0,))[0] or lr
        if lr_groups:
            rates["lr_groups"] = tuple(rate for _, rate in lr_groups)
        return replace(config, part_lrs=rates, details={"embedding": embedding, "lr_groups": lr_groups})

    def groups(self, config: TrainingConfig, params: Any) -> tuple[list[Group] | None, Sequence[str]]:
        if not config.details:
            return super().groups(config, params)
        model = require_module(params, "A rate for each part")
        spared, no_decay = undecayed(model), {"weight_decay": 0.0}
        if "loraplus" in config.details:  # as PEFT makes them
            faster, embedding = config.details["loraplus"]
            lrs = (config.options["lr"], embedding, faster, faster)

            def by_factor(name: str, param: Tensor) -> int | None:
                is_faster = "lora_B" in name or param.ndim == 1
                place = 1 if "lora_embedding_" in name else 2 + (param in spared) if is_faster else 0
                return place if param.requires_grad else None

            return sort_into(model, [{"lr": lr, **no_decay} for lr in lrs], by_factor), ()
        lr_groups = config.details["lr_groups"]

        def by_module(name: str, param: Tensor) -> int | None:
            if not param.requires_grad:
                return None
            if name.endswith("modules_to_save.default.weight") or "embed_tokens" in name or "lm_head" in name:
                return 1
            places = (
                3 + index for index, (modules, _) in enumerate(lr_groups) if any(m in name for m in modules)
            )
            return 2 if param in spared else next(places, 0)

        options = [{}, {"lr": config.details["embedding"], **no_decay}, no_decay]
        options += [{"lr": lr} for _, lr in lr_groups]
        return [group for group in sort_into(model, options, by_module) if group["params"]], ()
