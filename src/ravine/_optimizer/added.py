"""How a release adds an option without adding a key to the groups.

Distributed checkpoint looks up each of the live groups' keys in the file, and fails on one that an
earlier release did not save. So a rule's keys never change, and every option that comes later is
kept, as JSON, under one key that has been there from the start:

    _options = {..., ADDED_KEY: AddedOptions(nesterov=(parse_flag, False))}

The constructor, a group's dict and `_rule` use the option by its name, like any other.
"""

import json
from typing import Any

from ravine._optimizer.options import Parser

ADDED_KEY, NONE_ADDED = "ravine_added", "{}"


class AddedOptions:
    """The parser of ADDED_KEY. Takes each option's parser, and the value that earlier releases behaved by.

    That value is not written, so earlier releases still read the checkpoints of those who leave it alone.
    """

    def __init__(self, **options: tuple[Parser, Any]) -> None:
        self._parsers = {name: parser for name, (parser, _) in options.items()}
        self._before = {name: value for name, (_, value) in options.items()}
        self.names = frozenset(options)

    def __call__(self, name: str, text: Any) -> str:
        return self._text(self.unpacked(text))

    def _text(self, values: dict[str, Any]) -> str:
        return json.dumps({k: v for k, v in values.items() if v != self._before[k]}, sort_keys=True)

    def unpacked(self, text: Any) -> dict[str, Any]:
        try:
            values = dict(json.loads(text))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"The group key {ADDED_KEY!r} is damaged. Leave it as ravine wrote it."
            ) from error
        if unknown := values.keys() - self.names:
            raise ValueError(f"This checkpoint uses {sorted(unknown)}, of a later release. Upgrade ravine.")
        return self._before | {name: self._parsers[name](name, value) for name, value in values.items()}

    def pack(self, group: dict[str, Any]) -> None:
        """Moves the options that the group has by name under ADDED_KEY."""
        if given := {name: self._parsers[name](name, group[name]) for name in self.names & group.keys()}:
            group[ADDED_KEY] = self._text(self.unpacked(group[ADDED_KEY]) | given)
            for name in given:
                del group[name]
