"""Replaces `${other.key}` by that key's value, as OmegaConf does, but runs no resolver."""

import re
from typing import Any

from ravine._config.limits import MAX_DEPTH, check_size
from ravine._config.tree import Unreadable

_REFERENCE = re.compile(r"(?<!\\)\$\{([^${}]*+)\}")
_Scopes = tuple[Any, ...]


class _Unresolved(Exception):
    pass


class _Resolver:
    def __init__(self, roots: list[dict[str, Any]]) -> None:
        self._roots = roots
        self._done: dict[tuple[int, Any], Any] = {}
        self._open: set[tuple[int, Any]] = set()
        self._text_size = 0

    def resolve(self, node: Any, scopes: _Scopes) -> Any:
        """`scopes` are the containers around `node`, outermost first."""
        if isinstance(node, dict):
            return {key: self._child((*scopes, node), key) for key in node}
        if isinstance(node, list):
            return [self._child((*scopes, node), index) for index in range(len(node))]
        if isinstance(node, str) and "${" in node:
            try:
                return self._substitute(node, scopes)
            except _Unresolved as error:
                return Unreadable(str(error))
        return node

    def _child(self, scopes: _Scopes, key: Any) -> Any:
        node = scopes[-1][key]
        if not isinstance(node, dict | list) and not (isinstance(node, str) and "${" in node):
            return node
        place = id(scopes[-1]), key
        if place in self._open:
            return Unreadable(f"its references lead in a circle through {key!r}.")
        if len(self._open) > 2 * MAX_DEPTH:
            return Unreadable("its references are nested too deep.")
        if place not in self._done:
            self._open.add(place)
            self._done[place] = self.resolve(node, scopes)
            self._open.remove(place)
        return self._done[place]

    def _substitute(self, text: str, scopes: _Scopes) -> Any:
        def as_text(match: re.Match[str]) -> str:
            value = self._follow(match[1], scopes)
            if isinstance(value, dict | list):
                raise _Unresolved(f"{match[0]} is a section or list, which cannot be part of a text.")
            self._text_size += len(str(value))
            check_size(repeated=self._text_size)
            return str(value)

        # Each pass resolves the innermost references of `${sizes.${size}.lr}`.
        for _ in range(MAX_DEPTH):
            if whole := _REFERENCE.fullmatch(text.strip()):
                return self._follow(whole[1], scopes)
            text, count = _REFERENCE.subn(as_text, text)
            if not count:
                break
        return text

    def _follow(self, reference: str, scopes: _Scopes) -> Any:
        reference = reference.strip()
        if ":" in reference:
            raise _Unresolved(f"${{{reference}}} calls a resolver, and none is run. Write the value itself.")
        dots = len(reference) - len(reference.lstrip("."))
        keys = re.findall(r"[^.\[\]]+", reference)
        starts = [scopes[: max(len(scopes) - dots + 1, 0)]] if dots else [(root,) for root in self._roots]
        for start in starts:
            try:
                value = self._descend(start, keys)
            except (LookupError, ValueError, TypeError):
                check_size(repeated=self._text_size)
                continue
            if isinstance(value, Unreadable):
                raise _Unresolved(value.reason)
            return value
        raise _Unresolved(f"${{{reference}}} is not a key of this config. Define it, or write the value.")

    def _descend(self, scopes: _Scopes, keys: list[str]) -> Any:
        if not keys or len(keys) > MAX_DEPTH:
            raise LookupError
        for position, word in enumerate(keys, start=1):
            if not isinstance(scopes[-1], dict | list):
                raise LookupError
            key: Any = int(word) if isinstance(scopes[-1], list) else word
            node = scopes[-1][key]
            # A section on the way stays unresolved, since it may hold the very reference being followed.
            if position == len(keys) or not isinstance(node, dict | list):
                node = self._child(scopes, key)
            scopes = (*scopes, node)
        return scopes[-1]


def resolve_references(document: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """A copy of `document` whose references are looked up in `whole`."""
    # mcli hands the trainer what stands under `parameters`, so references there start from it.
    roots = [root for root in (whole.get("parameters"), whole) if isinstance(root, dict)]
    resolved: dict[str, Any] = _Resolver(roots).resolve(document, ())
    return resolved
