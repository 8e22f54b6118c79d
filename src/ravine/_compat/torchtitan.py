"""torchtitan's TOML files."""

from typing import Any

from ravine._config.block import BlockTool
from ravine._config.names import RECIPES
from ravine._config.recipes import Dialect, implementation_detail
from ravine._config.sections import Section, View, count, number
from ravine._config.tool import RunPlan, warmup, words

_DEFAULTS = {"lr": 8e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
_DETAILS = dict.fromkeys(("implementation", "early_step_in_backward"), implementation_detail)


class Torchtitan(BlockTool):
    name = "torchtitan"
    names = Dialect(
        {
            name: RECIPES[name.lower()].using(**_DEFAULTS).translating(**_DETAILS)
            for name in ("Adam", "AdamW")
        },
        separate_betas=True,
    )
    clip_key = ("training", "max_norm")
    type_key = "name"
    marks = words("dump_folder data_parallel_shard_degree early_step_in_backward")
    hints = words("flavor")
    takes_ravine = None

    def stated_name(self, section: Section) -> Any:
        """llm-foundry has the same block, but spells its names in lower case."""
        name = super().stated_name(section)
        return name if isinstance(name, str) and name in self.names.recipes else None

    def default_anchors(self, sections: list[Section]) -> list[Section]:
        return []

    def run_plan(self, view: View) -> RunPlan:
        return RunPlan(
            **warmup(view.first("warmup_steps", default=200)),
            max_grad_norm=number(view.first("max_norm", default=1.0)),
            steps=count(view.first("steps")),
        )
