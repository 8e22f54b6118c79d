"""The arguments of diffusers' training scripts, many of which kohya shares."""

from typing import ClassVar

from ravine._compat.packages import BNB_CLASSES
from ravine._config.flat import ADAM_BETAS, ADAM_EPSILON, WEIGHT_DECAY, FlatTool, OptionKey
from ravine._config.names import RECIPES
from ravine._config.recipes import Dialect
from ravine._config.sections import View
from ravine._config.tool import words


class Diffusers(FlatTool):
    name = "diffusers"
    names = Dialect(
        {
            "adamw": RECIPES["adamw"],
            "adamw8bit": BNB_CLASSES["AdamW8bit"],
            "prodigy": RECIPES["prodigy"].using(use_bias_correction=True, safeguard_warmup=True),
        },
        separate_betas=True,
    )
    name_keys = ("optimizer",)
    default_name = "adamw"
    option_keys: ClassVar = {
        **ADAM_BETAS,
        "adam_epsilon": ADAM_EPSILON,
        "adam_weight_decay": WEIGHT_DECAY,
        **{
            f"prodigy_{option}": OptionKey(option, "d_coef")
            for option in ("beta3", "decouple", "use_bias_correction", "safeguard_warmup")
        },
    }
    # The scripts differ in their defaults, so only a config that states the decay counts as theirs.
    needs_one_of = words("adam_weight_decay")
    hints = needs_one_of | words(
        "pretrained_model_name_or_path train_data_dir max_train_steps use_8bit_adam num_train_epochs "
        "adam_epsilon instance_prompt checkpointing_steps"
    )
    takes_ravine = None

    def _name(self, view: View) -> str:
        name = super()._name(view)
        return "adamw8bit" if name.lower() == "adamw" and view.flag("use_8bit_adam") else name
