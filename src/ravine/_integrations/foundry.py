"""llm-foundry's entry points for the names that are recipes; its registry takes only classes.

Composer files an optimizer's state under the name of its class, and skips state filed under another. So
these classes bear the names of the originals, and resume their checkpoints.
"""

from typing import Any, ClassVar

from torch.optim.optimizer import ParamsT

from ravine import _rules as rules
from ravine._config.choices import choose


class _FromName:
    _recipe_name: ClassVar[str]

    def __init__(self, params: ParamsT, **options: Any) -> None:
        super().__init__(params, **choose(self._recipe_name, None, options).options)  # type: ignore[call-arg]


class DecoupledAdamW(_FromName, rules.AdamW):
    _recipe_name = "decoupled_adamw"


class DecoupledSGDW(_FromName, rules.SGD):
    _recipe_name = "decoupled_sgdw"


class DecoupledLionW(_FromName, rules.Lion):
    _recipe_name = "decoupled_lionw"


class DecoupledLionW_8bit(_FromName, rules.Lion):
    _recipe_name = "decoupled_lionw_8b"


class DecoupledAdaLRLion(_FromName, rules.AdaLRLion):
    _recipe_name = "adalr_lion"


class DecoupledClipLion(_FromName, rules.ClipLion):
    _recipe_name = "clip_lion"


class Adafactor(_FromName, rules.Adafactor):
    _recipe_name = "adafactor"
