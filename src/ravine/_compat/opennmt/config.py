"""OpenNMT-py."""

from typing import Any, ClassVar

from ravine._compat.packages import bnb
from ravine._config.choices import Choice
from ravine._config.flat import ADAM_BETAS, FlatTool, OptionKey
from ravine._config.names import RECIPES, find_recipe
from ravine._config.recipes import Dialect, rule_defaults
from ravine._config.sections import View, count, number
from ravine._config.tool import RunPlan, batch_size, warmup, word, words
from ravine._optimizer.options import NON_NEGATIVE

_DEFAULT_CLIP = 5.0

_NAMES = Dialect(
    {
        "sgd": RECIPES["sgd"],
        **{name: RECIPES[name] for name in ("adagrad", "adadelta")},
        **dict.fromkeys(["adam", "fusedadam"], RECIPES["adam"]),
        "adamw8bit": bnb(RECIPES["adamw"], "8bit"),
        "pagedadamw8bit": bnb(RECIPES["adamw"], "8bit", paged=True),
        "pagedadamw32bit": bnb(RECIPES["adamw"], "fp32", paged=True),
        "lamb": RECIPES["lamb"].using(variant="opennmt"),
    },
    # Its Adafactor is a rule of its own, which shares only the name, and its sparseadam is two optimizers.
    lacking={"adafactor": "ravine_adafactor", "sparseadam": "ravine_sparse_adam"},
    separate_betas=True,
)


def _zero_means_off(name: str, value: Any) -> float | None:
    return NON_NEGATIVE(name, value) or None


class OpenNmt(FlatTool):
    name = "opennmt"
    names = _NAMES
    name_keys = ("optim",)
    default_name = "sgd"
    default_lr = 1.0
    # `ravine run` adds this key, and those of LAMB.
    args_key = "optim_args"
    option_keys: ClassVar = {
        **ADAM_BETAS,
        "adagrad_accumulator_init": OptionKey("initial_accumulator_value", "initial_accumulator_value"),
        "lamb_beta1": OptionKey("beta1", "variant"),
        "lamb_beta2": OptionKey("beta2", "variant"),
        "lamb_eps": OptionKey("eps", "variant"),
        "lamb_wd": OptionKey("weight_decay", "variant"),
        # OpenNMT-py clips inside its optimizer; the other tools do so in their training loop.
        "max_grad_norm": OptionKey("max_grad_norm", "max_grad_norm", _zero_means_off),
    }
    marks = words(
        "save_model train_steps valid_steps save_checkpoint_steps decay_method accum_count param_init "
        "learning_rate_decay start_decay_steps adagrad_accumulator_init lamb_beta1 lamb_beta2 "
        "lamb_eps lamb_wd"
    )
    hints = words("save_data src_vocab tgt_vocab batch_type gpu_ranks encoder_type decoder_type")
    lora_keys = words("lora_layers")

    def choose(self, view: View, name: str, **overrides: Any) -> Choice:
        if view.get("max_grad_norm") is None and "max_grad_norm" in rule_defaults(
            find_recipe(name, _NAMES).rule
        ):
            overrides = {"max_grad_norm": _DEFAULT_CLIP} | overrides
        return super().choose(view, name, **overrides)

    def run_plan(self, view: View) -> RunPlan:
        schedule = word(view.first("decay_method"))
        steps = count(view.first("warmup_steps")) or 4000
        width = count(view.first("hidden_size", "rnn_size")) or 500
        peaks = {"noam": (width * steps) ** -0.5, "noamwd": (width * steps) ** -0.5, "rsqrt": steps**-0.5}
        return RunPlan(
            schedule=schedule,
            **warmup(steps if schedule.startswith("noam") else None),
            max_grad_norm=number(view.first("max_grad_norm", default=_DEFAULT_CLIP)),
            steps=count(view.first("train_steps")),
            batch_size=batch_size(view.first("batch_size"), view.first("accum_count")),
            peak_lr_scale=peaks.get(schedule, 1.0),
        )
