"""ai-toolkit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ravine._compat.packages import ADAFACTOR, DECOUPLED_ADAM, ROUNDING, bnb
from ravine._config.choices import Choice, raise_small_lrs
from ravine._config.flat import FlatTool
from ravine._config.names import RECIPES
from ravine._config.recipes import Dialect, Recipe, choice, implementation_detail, renamed
from ravine._config.sections import Section, View, count, number
from ravine._config.tool import RunPlan, batch_size, warmup, word, words
from ravine._optimizer.options import parse_number


def _adafactor_eps(name: str, value: Any) -> Mapping[str, Any]:
    try:
        return {name: (parse_number(name, value), 1e-3)}
    except ValueError:
        return {name: value}


def _multiplier(recipe: Recipe) -> Recipe:
    return replace(recipe, small_lr_means_one=True)


_8BIT_ADAM = DECOUPLED_ADAM.using(eps=1e-6, state_format="8bit").translating(
    decouple=renamed("decoupled_weight_decay")
)

_NAMES = Dialect(
    {
        "adam": RECIPES["adam"].using(eps=1e-6),
        "adamw": RECIPES["adamw"].using(eps=1e-6),
        "adagrad": RECIPES["adagrad"],
        "lion": RECIPES["lion"],
        "lion8bit": bnb(RECIPES["lion"], "8bit"),
        "adam8bit": bnb(DECOUPLED_ADAM.using(eps=1e-6), "8bit"),
        "adamw8bit": bnb(RECIPES["adamw"].using(eps=1e-6), "8bit"),
        "ademamix8bit": bnb(RECIPES["ademamix"].using(eps=1e-6), "8bit"),
        "adam8": _8BIT_ADAM,
        # ai-toolkit passes `decouple` itself here.
        "adamw8": RECIPES["adamw"]
        .using(eps=1e-6, weight_decay=0.0, state_format="8bit")
        .translating(decouple=choice({"true": {}}, "Use adam8 for an L2 penalty.")),
        "adafactor": ADAFACTOR.translating(
            eps=_adafactor_eps,
            stochastic_rounding=ROUNDING,
            stochastic_accumulation=implementation_detail,
            do_paramiter_swapping=choice({"false": {}}, "Set it beside `optimizer`, under `train`."),
            paramiter_swapping_factor=implementation_detail,
        ),
        "prodigy": _multiplier(RECIPES["prodigy"].using(eps=1e-6)),
        "prodigy8bit": _multiplier(RECIPES["prodigy"].using(eps=1e-6, state_format="8bit")),
        "dadaptation": replace(
            _multiplier(RECIPES["dadapt_adam"].using(eps=1e-6)), successor="dadaptationadam"
        ),
        "dadaptationadam": _multiplier(RECIPES["dadapt_adam"].using(eps=1e-6)),
        "dadaptationlion": _multiplier(RECIPES["dadapt_lion"]),
        "adamw_schedule_free": RECIPES["schedule_free_adamw"],
    },
    lacking=dict.fromkeys(["automagic", "automagic2", "automagic3", "automagicexperiment"], "adafactor"),
    patterns={
        "prodigy8bit.+": "prodigy8bit",
        "prodigy.+": "prodigy",
        "dadaptation.+adam": "dadaptationadam",
        "dadaptation.+lion": "dadaptationlion",
    },
)


class AiToolkit(FlatTool):
    name = "ai-toolkit"
    names = _NAMES
    name_keys = ("optimizer",)
    lr_key = "lr"
    default_name = "adamw"
    default_lr = 1e-6
    args_key = "optimizer_params"
    passes_args = True
    unused_keys = ("unet_lr", "text_encoder_lr")
    marks = words("train_unet training_folder content_or_style do_paramiter_swapping")
    hints = words("job process noise_scheduler ema_config")
    lora_keys = words("linear_alpha")

    def default_anchors(self, sections: list[Section]) -> list[Section]:
        with_lr = [each for each in sections if not {self.lr_key, self.args_key}.isdisjoint(each.keys)]
        return with_lr or [each for each in sections if each.path[-1:] == ("train",)]

    def owns(self, section: Section) -> bool:
        return super().owns(section) or (section.path[-1:] == ("train",) and "process" in section.path)

    def view(self, anchor: Section, sections: list[Section]) -> View:
        return View(anchor, [anchor])

    def choose(self, view: View, name: str, **overrides: Any) -> Choice:
        return raise_small_lrs(super().choose(view, name, **overrides), [])[0]

    def run_plan(self, view: View) -> RunPlan:
        schedule = word(view.first("lr_scheduler", default="constant"))
        options = view.anchor.keys.get("lr_scheduler_params")
        options = options if isinstance(options, dict) else {}
        default_warmup = 1000 if schedule == "constant_with_warmup" else None
        return RunPlan(
            schedule=schedule,
            **warmup(options.get("num_warmup_steps", options.get("warmup_steps", default_warmup))),
            max_grad_norm=number(view.first("max_grad_norm", default=1.0)),
            steps=count(view.first("steps")),
            batch_size=batch_size(
                view.first("batch_size"), view.first("gradient_accumulation", "gradient_accumulation_steps")
            ),
        )
