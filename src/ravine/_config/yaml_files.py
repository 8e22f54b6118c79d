"""Parses YAML text, within the limits and without building any Python object."""

from typing import Any

import yaml

from ravine._config.limits import TOO_DEEP, VALUE_SIZE, check_depth, check_size
from ravine._config.tree import Unreadable, from_pairs

_MERGE_TAG = "tag:yaml.org,2002:merge"
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        # Overriding a merged key is what merges are for, so only the mapping's own keys can clash.
        written = [pair for pair in node.value if pair[0].tag != _MERGE_TAG]
        mapping = super().construct_mapping(node, deep=True)
        pairs = ((self.construct_object(key), self.construct_object(value)) for key, value in written)
        return mapping | from_pairs(pairs)


# yaml.dump writes betas with this tag.
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", yaml.SafeLoader.construct_yaml_seq)
_Loader.add_constructor(None, lambda _, node: Unreadable(f"its tag {node.tag} asks for code to be run."))


def _check_events(text: str) -> None:
    """Measure the text as it would be with aliases expanded, before anything expands them."""
    anchored: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    size = repeated = 0
    for event in yaml.parse(text, _SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, size))
            size += VALUE_SIZE
            check_depth(len(open_collections))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchored[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = VALUE_SIZE + len(event.value)
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
            repeated += anchored.get(event.anchor, 0)
            check_size(repeated=repeated)


def _explain(error: yaml.YAMLError, text: str) -> str:
    # libyaml looks ahead, and so may reach its own depth limit before it has reported any level.
    if "maximum nesting depth" in str(error):
        return TOO_DEEP
    reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
    mark = getattr(error, "problem_mark", None)
    # Quoting the line shows a tab or a no-break space for what it is.
    lines = text.splitlines()[mark.line : mark.line + 1] if mark else []
    return f"{reason}. That line is {lines[0][:80]!r}." if lines else reason


def parse_yaml(text: str) -> Any:
    try:
        _check_events(text)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.YAMLError as error:
        raise ValueError(_explain(error, text)) from None
    if len(documents) > 1:
        raise ValueError(f"It holds {len(documents)} YAML documents, separated by '---'. Keep one.")
    return documents[0] if documents else None
