"""OpenNMT-py, for `optim: ravine_lion`."""

import math
from types import ModuleType
from typing import Any

from torch import nn

from ravine._compat.averaging import keep_average_in_saves, set_mode
from ravine._compat.building import build_for_config, step_size
from ravine._compat.opennmt.config import OpenNmt
from ravine._compat.patching import wrapping
from ravine._config.names import is_ravines
from ravine._config.sections import View, list_sections

_TOOL = OpenNmt()
_ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999}


class _OrRavines(list[str]):
    def __contains__(self, name: object) -> bool:
        return is_ravines(name) or super().__contains__(name)


def patch_options(module: ModuleType) -> None:
    @wrapping(module, "train_opts")
    def _(original: Any, parser: Any) -> None:
        original(parser)
        actions = {action.dest: action for action in parser._actions}
        actions["optim"].choices = _OrRavines(actions["optim"].choices)
        for key in sorted(_TOOL.option_keys.keys() - actions.keys()):
            parser.add(f"--{key}", f"-{key}", type=float)
        parser.add("--optim_args", "-optim_args", help="Options for a ravine optimizer: key=value,key=value.")
        # None until an optimizer is built, so that Adam's defaults do not reach Lion.
        parser.set_defaults(**dict.fromkeys(_ADAM_DEFAULTS))


def patch_optimizers(module: ModuleType) -> None:
    @wrapping(module, "build_torch_optimizer")
    def _(original: Any, model: nn.Module, opt: Any) -> Any:
        if not is_ravines(opt.optim):
            if getattr(opt, "optim_args", None):
                raise ValueError(f"optim_args is for ravine's optimizers. Write optim: ravine_{opt.optim}.")
            vars(opt).update(
                {key: value for key, value in _ADAM_DEFAULTS.items() if getattr(opt, key, value) is None}
            )
            return original(model, opt)
        # OpenNMT-py's wrapper around the optimizer has clipped already.
        section = next(list_sections(vars(opt) | {"max_grad_norm": 0}))
        trainable = [param for param in model.parameters() if param.requires_grad]
        optimizer = build_for_config(
            _TOOL.choose(View(section, [section]), opt.optim), model, [{"params": trainable}]
        )
        keep_average_in_saves(optimizer, model)
        return optimizer

    @wrapping(module.Optimizer, "zero_grad")
    def _(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        set_mode(wrapper._optimizer, "train")  # after a checkpoint of the average
        return original(wrapper, *args, **kwargs)

    norms: list[Any] = []

    @wrapping(module, "clip_grad_norm_")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        norms.append(original(*args, **kwargs))
        return norms[-1]

    @wrapping(module.Optimizer, "step")
    def _(original: Any, wrapper: Any) -> None:
        norms.clear()
        original(wrapper)
        wrapper.ravine_grad_norms = list(norms)


def patch_trainer(module: ModuleType) -> None:
    @wrapping(module.Trainer, "_maybe_report_training")
    def _(original: Any, trainer: Any, step: int, *args: Any, **kwargs: Any) -> Any:
        result, manager = original(trainer, step, *args, **kwargs), trainer.report_manager
        if manager and step % manager.report_every == 0 and (values := step_size(trainer.optim._optimizer)):
            if norms := trainer.optim.ravine_grad_norms:
                values["grad_norm"] = math.hypot(*map(float, norms))
            manager.log("; ".join(f"{key}: {value:.3g}" for key, value in values.items()))
        return result

    @wrapping(module.Trainer, "validate")
    def _(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        set_mode(trainer.optim._optimizer, "eval")
        return original(trainer, *args, **kwargs)
