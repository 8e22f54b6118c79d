"""torchtune builds any class by its path. Its logs show only the groups' lr."""

from types import ModuleType
from typing import Any

from ravine._compat.building import latest_step_size
from ravine._compat.patching import wrapping


def patch_loggers(module: ModuleType) -> None:
    def log_dict(original: Any, logger: Any, payload: dict[str, Any], step: int) -> Any:
        return original(logger, {**payload, **latest_step_size()} if "lr" in payload else payload, step)

    for logger_class in module.MetricLoggerInterface.__subclasses__():
        wrapping(logger_class, "log_dict")(log_dict)
