"""LightningCLI."""

from ravine._compat.packages import ClassPathTool
from ravine._config.sections import View, count, number
from ravine._config.tool import RunPlan


class Lightning(ClassPathTool):
    name = "lightning"
    clip_key = ("trainer", "gradient_clip_val")
    type_key = "class_path"
    options_key = "init_args"

    def run_plan(self, view: View) -> RunPlan:
        return RunPlan(
            max_grad_norm=number(view.first("gradient_clip_val")),
            steps=count(view.first("max_steps")),
            epochs=count(view.first("max_epochs")),
        )
