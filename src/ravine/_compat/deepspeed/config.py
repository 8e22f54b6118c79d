"""DeepSpeed's JSON."""

from typing import Any

from ravine._compat.packages import DECOUPLED_ADAM
from ravine._config.block import BlockTool
from ravine._config.names import RECIPES
from ravine._config.recipes import Dialect, choice, implementation_detail, renamed
from ravine._config.sections import View, count, number
from ravine._config.tool import RunPlan, warmup, words

_DETAILS = dict.fromkeys(("torch_adam", "set_grad_none", "fp32_optimizer_states"), implementation_detail)
_CORRECTED = choice({"true": {}})
_NAMES = Dialect(
    {
        "Adam": DECOUPLED_ADAM.translating(
            **_DETAILS, adam_w_mode=renamed("decoupled_weight_decay"), bias_correction=_CORRECTED
        ),
        "AdamW": RECIPES["adamw"]
        .using(weight_decay=0.0)
        .translating(**_DETAILS, adam_w_mode=implementation_detail, bias_correction=_CORRECTED),
        "Lamb": RECIPES["lamb"]
        .using(variant="deepspeed")
        .translating(
            max_coeff=renamed("max_trust_ratio"),
            min_coeff=renamed("min_trust_ratio"),
            eps_inside_sqrt=choice({"false": {}}),
            amsgrad=choice({"false": {}}),
        ),
        "Lion": RECIPES["lion"].using(lr=1e-3).translating(**_DETAILS),
        "Adagrad": RECIPES["adagrad"],
        "SGD": RECIPES["sgd"],
    },
    lacking={
        **dict.fromkeys(["OneBitAdam", "ZeroOneAdam", "MuAdam", "MuAdamW"], "Adam"),
        "OneBitLamb": "Lamb",
        "MuSGD": "SGD",
        # Its Muon takes other options, and routes parameters by tags.
        "Muon": "ravine_muon",
    },
)


class DeepSpeed(BlockTool):
    name = "deepspeed"
    names = _NAMES
    clip_key = ("gradient_clipping",)
    type_key = "type"
    options_key = "params"
    call_keys = ("legacy_fusion",)
    marks = words("zero_optimization train_micro_batch_size_per_gpu steps_per_print wall_clock_breakdown")
    hints = words("train_batch_size gradient_clipping")

    def _options(self, view: View, stated: dict[str, Any]) -> dict[str, Any]:
        if automatic := [key for key, value in stated.items() if value == "auto"]:
            raise ValueError(
                f'{automatic[0]} is "auto", which Trainer fills in from its own arguments. Write the '
                "value, or pass Trainer's config."
            )
        # torch's AdamW, which `torch_adam` picks, has a decay of its own.
        is_torchs = stated.get("torch_adam") is True and stated.get("adam_w_mode", True) is True
        return {"weight_decay": 1e-2, **stated} if is_torchs else stated

    def run_plan(self, view: View) -> RunPlan:
        is_whole = not self.marks.isdisjoint(view.anchor.keys)
        steps = view.first("warmup_num_steps")
        return RunPlan(
            **(warmup(steps) if steps else {}),
            max_grad_norm=number(view.first("gradient_clipping")) if is_whole else None,
            batch_size=count(view.first("train_batch_size")),
        )
