"""DeepSpeed, for `"optimizer": {"type": "ravine_lion"}` in its config."""

from types import ModuleType
from typing import Any

from ravine._compat.building import started, step_size, unwrapped, watch_for_left_out
from ravine._compat.deepspeed.config import DeepSpeed
from ravine._compat.patching import wrapping
from ravine._config.choices import choose
from ravine._config.factory import build
from ravine._config.grouping import route
from ravine._config.names import is_ravines


def patch_engine(module: ModuleType) -> None:
    engine_class = module.DeepSpeedEngine

    @wrapping(engine_class, "_is_supported_optimizer")
    def _(original: Any, engine: Any, name: str) -> Any:
        return is_ravines(name) or original(engine, name)

    @wrapping(engine_class, "_configure_basic_optimizer")
    def _(original: Any, engine: Any, model_parameters: Any) -> Any:
        if not is_ravines(name := engine.optimizer_name()):
            return original(engine, model_parameters)
        choice = choose(name, DeepSpeed.names, engine.optimizer_params() or {})
        is_flat = engine.zero_optimization() or engine.fp16_enabled() or engine.bfloat16_enabled()
        if choice.doctor and is_flat:
            raise ValueError(
                "ZeRO and DeepSpeed's 16-bit modes flatten the tensors that the Doctor compares. "
                "Diagnose a short run without them."
            )
        # ravine refuses by itself what would be wrong on ZeRO's partitions.
        engine._config.zero_allow_untested_optimizer = True
        params = list(model_parameters)
        groups = params if params and isinstance(params[0], dict) else [{"params": params}]
        groups = [group | {"params": list(group["params"])} for group in groups]
        optimizer = build(choice, route(choice.recipe.rule, engine.module, groups, choice.options))
        if not is_flat:  # Otherwise the optimizer holds copies of the parameters.
            watch_for_left_out(optimizer, engine.module)
        return started(optimizer, choice.doctor, engine.module)

    @wrapping(engine_class, "step")
    def _(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        steps = engine.global_steps
        result = original(engine, *args, **kwargs)
        optimizer = unwrapped(engine.basic_optimizer)
        if optimizer and engine.monitor.enabled and engine.global_rank == 0 and engine.global_steps != steps:
            values = step_size(optimizer) | {"grad_norm": engine.get_global_grad_norm()}
            known = {f"Train/Samples/{key}": float(x) for key, x in values.items() if x is not None}
            engine.monitor.write_events([(*pair, engine.global_samples) for pair in known.items()])
        return result
