"""kohya's sd-scripts, and the JSON of its GUI."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from ravine._compat.packages import ADAFACTOR, BNB_CLASSES, CLASS_PATHS, LACKING_CLASSES, bnb
from ravine._config.arguments import parse_arguments
from ravine._config.flat import FlatTool, is_set
from ravine._config.grouping import Group, is_lora_b, refine, require_module, sort_into
from ravine._config.names import RECIPES
from ravine._config.recipes import Dialect
from ravine._config.sections import Section, View, clean_key, count, number
from ravine._config.tool import RunPlan, TrainingConfig, batch_size, warmup, word, words
from ravine._optimizer.options import NON_NEGATIVE

_NESTEROV = RECIPES["sgd"].using(momentum=0.9, nesterov=True)
_RELATIVE_ADAFACTOR = replace(ADAFACTOR, options={})
_NAMES = Dialect(
    {
        "AdamW": RECIPES["adamw"],
        "Lion": RECIPES["lion"],
        "Prodigy": RECIPES["prodigy"],
        "SGDNesterov": _NESTEROV,
        "SGDNesterov8bit": bnb(_NESTEROV, "8bit"),
        "DAdaptAdam": RECIPES["dadapt_adam"],
        "DAdaptLion": RECIPES["dadapt_lion"],
        "Adafactor": _RELATIVE_ADAFACTOR,
        "AdamWScheduleFree": RECIPES["schedule_free_adamw"],
        **BNB_CLASSES,
        # kohya imports a dotted name. Here it is only looked up.
        **CLASS_PATHS,
        **dict.fromkeys(
            ["transformers.Adafactor", "transformers.optimization.Adafactor"], _RELATIVE_ADAFACTOR
        ),
    },
    lacking={
        **dict.fromkeys(["DAdaptation", "DAdaptAdamPreprint", "DAdaptAdaGrad", "DAdaptSGD"], "DAdaptAdam"),
        **dict.fromkeys(["DAdaptAdan", "DAdaptAdanIP"], "DAdaptAdam"),
        **dict.fromkeys(["RAdamScheduleFree", "SGDScheduleFree"], "AdamWScheduleFree"),
        **LACKING_CLASSES,
    },
)

_FLAG = re.compile(r"(?:^|\s)--([\w-]++)=?")
_TEXT_ENCODER = re.compile(
    r"(?:^|\.)(?:(?:lora_)?te(\d)?[_.]|text_encoders\.(\d)|text_encoder_?(\d)?[_.]|text_model\.|clip_[lg]\.|t5xxl\.)"
)
_T5 = re.compile(r"t5xxl|lora_te3|SelfAttention|DenseReluDense")
_UNET = re.compile(r"(?:^|\.)(?:lora_)?unet(?:_loras)?[_.]")
_FINE_TUNING_KEYS = ("learning_rate_te1", "learning_rate_te2", "learning_rate_te3")
_ENCODER_KEYS = ("text_encoder_lr", "t5xxl_lr", "learning_rate_te", *_FINE_TUNING_KEYS)
_LORAPLUS_KEYS = ("loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio")
_BLOCK_RATES = ("block_lr", "down_lr_weight", "mid_lr_weight", "up_lr_weight", "network_reg_lrs")


def _encoder_number(name: str) -> int | None:
    """1, 2 or 3 for a parameter of a text encoder."""
    matches = list(_TEXT_ENCODER.finditer(name))
    for match in matches:
        if match[1] or match[3]:
            return min(max(int(match[1] or match[3]), 1), 3)
        if match[2]:
            return min(int(match[2]) + 1, 3)
    return (3 if "t5xxl" in name else 2 if "clip_g" in name else 1) if matches else None


def _encoder_lr(rates: dict[str, tuple[float, ...]], encoder: int, names: list[str], is_alone: bool) -> float:
    """The scripts for LoRA and for full fine-tuning have different keys, and the GUI saves all of them."""
    for_lora = ["t5xxl_lr"] * any(map(_T5.search, names)) + ["text_encoder_lr"]
    numbered = [_FINE_TUNING_KEYS[encoder - 1], "learning_rate_te"][:: -1 if is_alone else 1]
    keys = for_lora + numbered if any("lora" in name for name in names) else numbered + for_lora
    stated = next(rates[key] for key in (*keys, "learning_rate") if key in rates)
    return stated[min(encoder, len(stated)) - 1]


class Kohya(FlatTool):
    name = "kohya"
    names = _NAMES
    # The second is the GUI's.
    name_keys = ("optimizer_type", "optimizer")
    default_name = "AdamW"
    default_lr = 2e-6
    args_key = "optimizer_args"
    passes_args = True
    name_flags: ClassVar = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}
    part_lr_keys = ("unet_lr", *_ENCODER_KEYS)
    lacking_keys: ClassVar = dict.fromkeys(_BLOCK_RATES, "a rate for each block")
    marks = words(
        "optimizer_type optimizer_args use_lion_optimizer network_module network_dim network_alpha "
        "max_train_epochs save_model_as save_every_n_epochs lr_scheduler_num_cycles additional_parameters "
        "learning_rate_te learning_rate_te1 lora_type"
    )
    hints = words("pretrained_model_name_or_path train_data_dir max_train_steps use_8bit_adam lr_warmup")
    lora_keys = words("network_dim network_module")
    takes_ravine = "class"
    setup = "start the training with `ravine run`, for the fused backward pass and for d*lr in the logs"

    def view(self, anchor: Section, sections: list[Section]) -> View:
        view = View(anchor, sections, is_merged=True)
        _, *parts = _FLAG.split(str(view.get("additional_parameters") or ""))
        for flag, text in zip(parts[::2], parts[1::2], strict=True):
            view.overrides[clean_key(flag)] = text.strip().strip("\"'") or "true"
        return view

    def read(self, view: View) -> TrainingConfig:
        config = super().read(view)
        network = parse_arguments(view.get("network_args", headings=True), "network_args")
        if key := next((key for key in _BLOCK_RATES if is_set(network.get(key) or None)), None):
            raise ValueError(
                f"{key} in network_args asks for a rate for each block, which ravine cannot build from a "
                "config. Remove it, or build the optimizer with ravine.create."
            )
        if "lr" not in config.options:  # Adafactor's relative step
            return config
        ratios = {key: NON_NEGATIVE(key, network.get(key) or view.get(key) or 0) for key in _LORAPLUS_KEYS}
        rates = self.stated_rates(view)
        if "unet_lr" in rates and not any(map(any, rates.values())):
            rates = {}  # The GUI saves a 0 for each rate that was left alone.
        elif not any(rates.get("t5xxl_lr", (1,))):
            del rates["t5xxl_lr"]
        rates["learning_rate"] = (config.options["lr"],)
        encoders = [rate for key in _ENCODER_KEYS for rate in rates.get(key, ())] or rates["learning_rate"]
        return replace(
            config,
            options=config.options | {"lr": rates.get("unet_lr", rates["learning_rate"])[0] or max(encoders)},
            part_lrs=self._rates_in_use(view, rates),
            details={"rates": rates, **ratios},
        )

    def _rates_in_use(self, view: View, rates: dict[str, tuple[float, ...]]) -> dict[str, tuple[float, ...]]:
        unused: set[str] = set()
        if (sdxl := view.first("sdxl")) is not None:
            unused |= {"learning_rate_te"} if is_set(sdxl) else set(_FINE_TUNING_KEYS)
        is_unet_only = any(
            is_set(view.first(key)) for key in ("network_train_unet_only", "cache_text_encoder_outputs")
        )
        if is_unet_only:
            unused |= set(_ENCODER_KEYS)
        if "unet_lr" in rates and (is_unet_only or not rates.keys().isdisjoint(_ENCODER_KEYS)):
            unused.add("learning_rate")
        return {key: each for key, each in rates.items() if key not in unused and len(rates) > 1}

    def groups(self, config: TrainingConfig, params: Any) -> tuple[list[Group] | None, Sequence[str]]:
        """Each text encoder, the UNet, the rest. With LoRA+ each is followed by its `lora_up` matrices."""
        rates, lr = config.details.get("rates", {}), config.options.get("lr")
        common, for_unet, for_encoders = (config.details.get(key) for key in _LORAPLUS_KEYS)
        has_loraplus = common or for_unet or for_encoders
        model = require_module(params, "LoRA+") if has_loraplus else params
        is_divided = isinstance(model, nn.Module) and (len(rates) > 1 or has_loraplus)
        parts = self._parts(model, rates) if is_divided else []
        remarks = []
        if not parts and not {rate for each in rates.values() for rate in each} <= {0, lr}:
            remarks.append(
                "The config has different rates for unet_lr, text_encoder_lr and the rest, but no "
                f"parameter's name shows a UNet or a text encoder. All get lr={lr:g}."
            )
        if not has_loraplus:
            return parts or None, remarks

        def loraplus(name: str, group: Group) -> Group:
            ratio = (for_encoders if _encoder_number(name) else for_unet) or common
            return {"lr": group["lr"] * ratio} if ratio and is_lora_b(name) else {}

        if not any(is_lora_b(name) for name, _ in model.named_parameters()):
            remarks.append("The config asks for LoRA+, but no parameter is named like lora_up or lora_B.")
        return refine(parts or [{"params": list(model.parameters()), "lr": lr}], model, loraplus), remarks

    def _parts(self, model: nn.Module, rates: dict[str, tuple[float, ...]]) -> list[Group]:
        names = [name for name, _ in model.named_parameters()]
        by_encoder = {each: [name for name in names if _encoder_number(name) == each] for each in (1, 2, 3)}
        encoder_count, has_unet = sum(map(bool, by_encoder.values())), any(map(_UNET.search, names))
        if not (encoder_count or has_unet):
            return []
        lrs = [_encoder_lr(rates, each, members, encoder_count == 1) for each, members in by_encoder.items()]
        lrs += [rates.get("unet_lr", rates["learning_rate"])[0], rates["learning_rate"][0]]

        def place(name: str, _: Tensor) -> int:
            # What stands beside a text encoder is the denoiser, whatever it is called.
            return (_encoder_number(name) or (5 if has_unet and not _UNET.search(name) else 4)) - 1

        # Like kohya, leave out a part whose rate is 0: it then needs no state.
        groups = sort_into(model, [{"lr": lr} for lr in lrs], place)
        return [group for group in groups if group["params"] and group["lr"]]

    def run_plan(self, view: View) -> RunPlan:
        percent = number(view.first("lr_warmup"))
        return RunPlan(
            schedule=word(view.first("lr_scheduler", default="constant")),
            **warmup(view.first("lr_warmup_steps"), percent / 100 if percent else view.first("warmup_ratio")),
            max_grad_norm=number(view.first("max_grad_norm", default=1.0)),
            steps=count(view.first("max_train_steps")),
            epochs=number(view.first("max_train_epochs", "epoch")) or None,
            batch_size=batch_size(
                view.first("train_batch_size", "batch_size"), view.first("gradient_accumulation_steps")
            ),
        )
