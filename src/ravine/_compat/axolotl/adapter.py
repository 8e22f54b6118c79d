"""A plugin for Axolotl, which hands the optimizer's name on to Trainer."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from ravine._compat.startup.sitecustomize import patch_trainers


class AxolotlPlugin(BasePlugin):  # type: ignore[misc]
    """With `plugins: [ravine.AxolotlPlugin]` in the config, `optimizer: ravine_lion8bit` works."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        patch_trainers()
