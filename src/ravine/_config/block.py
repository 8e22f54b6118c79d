"""Tools that describe their optimizer in one mapping: its name or class, and its arguments."""

from typing import Any, ClassVar

from ravine._config.choices import choose
from ravine._config.sections import Section, View
from ravine._config.tool import Tool, TrainingConfig
from ravine._config.tree import KeyPath, readable, spell


class BlockTool(Tool):
    name_keys: ClassVar[tuple[str, ...]] = ("optimizer",)
    # The block's key for the name.
    type_key: ClassVar[str]
    # The block's key for the options, unless they stand beside the name.
    options_key: ClassVar[str | None] = None
    # Keys of the block that only say how the tool is to call the class.
    call_keys: ClassVar[tuple[str, ...]] = ()
    # The path of the key by which the tool's loop clips gradients.
    clip_key: ClassVar[tuple[str, ...]] = ()

    def _block(self, section: Section) -> tuple[KeyPath, Any]:
        keys = [key for key in self.name_keys if key in section.keys]
        return (*section.path, *keys[:1]), section.keys[keys[0]] if keys else None

    def stated_name(self, section: Section) -> Any:
        block = self._block(section)[1]
        return block.get(self.type_key) if isinstance(block, dict) else None

    def default_anchors(self, sections: list[Section]) -> list[Section]:
        """The block, passed on its own."""
        keys = sections[0].keys
        options = keys.get(self.options_key or "", keys)
        is_block = isinstance(keys.get(self.type_key), str) and isinstance(options, dict) and "lr" in options
        return sections[:1] if is_block else []

    def read(self, view: View) -> TrainingConfig:
        path, block = self._block(view.anchor)
        block = readable(view.anchor.mapping if block is None else block, path)
        options = {key: value for key, value in block.items() if key not in self.call_keys}
        name = options.pop(self.type_key)
        if not isinstance(name, str):
            raise ValueError(f"{spell((*path, self.type_key))} must name an optimizer, not {name!r}.")
        if self.options_key:
            options, strays = options.pop(self.options_key, None) or {}, options
            if strays or not isinstance(options, dict):
                where = spell((*path, self.options_key))
                found = f", not beside it: move or remove {', '.join(strays)}" if strays else ""
                raise ValueError(
                    f"{self.name} takes the optimizer's options as a mapping under {where}{found}."
                )
        choice = choose(self._meant(name), self.names, self._options(view, options))
        return self._record(choice, path=path, section=block)

    def _meant(self, name: str) -> str:
        return name

    def _options(self, view: View, stated: dict[str, Any]) -> dict[str, Any]:
        return stated
