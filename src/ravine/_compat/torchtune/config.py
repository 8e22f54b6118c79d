"""torchtune."""

from ravine._compat.packages import ClassPathTool
from ravine._config.sections import View, count, number
from ravine._config.tool import RunPlan, batch_size, warmup, words


class Torchtune(ClassPathTool):
    name = "torchtune"
    clip_key = ("clip_grad_norm",)
    type_key = "_component_"
    lora_keys = words("lora_rank")

    def run_plan(self, view: View) -> RunPlan:
        keys = view.anchor.keys
        if "checkpointer" not in keys:  # Only a whole config can be said not to warm up or clip.
            return RunPlan()
        return RunPlan(
            **warmup(view.first("num_warmup_steps")),
            max_grad_norm=number(keys.get("clip_grad_norm")) or 0.0,
            epochs=count(keys.get("epochs")),
            batch_size=batch_size(keys.get("batch_size"), keys.get("gradient_accumulation_steps")),
        )
