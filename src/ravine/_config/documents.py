"""Turns a config file or mapping into one plain tree, with references resolved."""

import enum
import json
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ravine._config.limits import MAX_BYTES, MAX_DEPTH, TOO_DEEP, check_tree
from ravine._config.references import resolve_references
from ravine._config.tree import from_pairs

ConfigSource = str | os.PathLike[str] | Mapping[Any, Any]

_TOML_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\."""
_DEEP_TOML_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_TOML_KEY_PART}){{{MAX_DEPTH}}}", re.MULTILINE)


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time over a dotted key, so this depth cannot wait until it has parsed.
    if _DEEP_TOML_KEY.search(text):
        raise ValueError(TOO_DEEP)
    return tomllib.loads(text)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=from_pairs)


def _parse_yaml(text: str) -> Any:
    from ravine._config.yaml_files import parse_yaml  # `import ravine` must not load PyYAML.

    return parse_yaml(text)


_PARSERS = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".toml": _parse_toml, ".json": _parse_json}


def _read_file(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is over 1 MB, the size limit for a config.")
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ValueError(f"Cannot tell the format of {path}: its name must end in {', '.join(_PARSERS)}.")
    try:
        return parse(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    except RecursionError:
        raise ValueError(f"Cannot read {path}: {TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}{_pasted_space(content)}") from None


def _pasted_space(content: bytes) -> str:
    """A no-break space cannot be seen, and the parser stumbles only on a later line."""
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f" Line {line} holds a no-break space: replace it with a plain one." if found else ""


def _is_omegaconf(node: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(node, omegaconf.Container)


def _unwrapped(node: Any) -> Any:
    # Reading an OmegaConf node key by key would run its resolvers and fail on every unrelated `???`.
    return (
        sys.modules["omegaconf"].OmegaConf.to_container(node, resolve=False) if _is_omegaconf(node) else node
    )


def _plain(node: Any) -> Any:
    if isinstance(node := _unwrapped(node), Mapping):
        return {str(key): _plain(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return [_plain(child) for child in node]
    return node.value if isinstance(node, enum.Enum) else node


def _checked_copy(tree: Any) -> Any:
    check_tree(tree := _unwrapped(tree))
    return _plain(tree)


def load_document(source: ConfigSource) -> dict[str, Any]:
    """The whole config as a new tree; `source` itself is left as it is."""
    if isinstance(source, str | os.PathLike):
        tree = _read_file(Path(source).expanduser())
        if not isinstance(tree, dict):
            raise ValueError(f"{source} holds no settings: a config is a mapping of keys to values.")
    elif isinstance(source, Mapping):
        tree = source
    else:
        raise TypeError(f"A config is a path or a mapping, not {type(source).__name__}.")
    document = _checked_copy(tree)
    # A part of an OmegaConf config, such as `cfg.optimizer`, refers to keys of the whole.
    whole = _checked_copy(tree._get_root()) if _is_omegaconf(tree) else document
    resolved = resolve_references(document, whole)
    check_tree(resolved)
    return resolved
