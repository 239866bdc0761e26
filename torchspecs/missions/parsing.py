"""YAML and JSON as a tree of dicts, lists and scalars, with no duplicate key and a bounded size."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from torchspecs.errors import SetupError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 8 * 2**20, 32, 1_000_000

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d{0,17})")
_FRACTION = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None, "": None}
# What often lies behind a syntax error, and is hard to tell from the parser's message.
_PASTED = {b"```": " Remove the ``` lines.", b"\xc2\xa0": " Replace its no-break spaces."}
_ADVICE = {
    "YAML": {**_PASTED, b"\t": " Indent with spaces, not tabs."},
    "JSON": {**_PASTED, b"": " JSON allows no comments and no comma before a closing bracket."},
}


class Unquoted(str):
    """YAML text with no quotes. As a name it stays text, so that `no` and `1.10` survive."""


def typed(tree: Any) -> Any:
    """The tree with its unquoted numbers, booleans and nulls read as such."""
    if isinstance(tree, dict):
        return {key: typed(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [typed(value) for value in tree]
    if not isinstance(tree, Unquoted):
        return tree
    # Not PyYAML's rules, under which 1e-1 is text, 010 is 8 and 1:30 is 90.
    if _WHOLE.fullmatch(tree):
        return int(tree)
    return float(tree) if _FRACTION.fullmatch(tree) else _WORDS.get(tree.lower(), str(tree))


def read_tree(file: Path) -> Any:
    """Parse a file: as JSON if its name ends in .json, or else as YAML."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SetupError(f"it cannot be read: {getattr(error, 'strerror', error)}.") from error
    if len(data) > MAX_BYTES:
        raise SetupError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    kind = "JSON" if file.suffix.lower() == ".json" else "YAML"
    try:
        tree = json.loads(data, object_pairs_hook=_mapping) if kind == "JSON" else _yaml(data)
    except RecursionError:
        raise _too_deep() from None
    except SetupError:
        raise
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise SetupError(f"it is not Unicode text: {error.reason}. Save it as UTF-8.") from error
    except (ValueError, yaml.YAMLError) as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, and may reach its own limit.
            raise _too_deep() from None
        reason = " ".join(str(error).replace('in "<byte string>",', "at").split())
        advice = "".join(text for mark, text in _ADVICE[kind].items() if mark in data)
        reason = reason if data.strip() else "it is empty"
        raise SetupError(f"it is not valid {kind}: {reason}.{advice}") from error
    _check_extent(tree)
    return tree


def _too_deep() -> SetupError:
    return SetupError(f"it is nested deeper than the limit of {MAX_DEPTH} levels.")


def _too_many() -> SetupError:
    return SetupError(f"with aliases written out, it has over the limit of {MAX_VALUES:,} values.")


def _check_extent(tree: Any) -> None:
    level, count = [tree], 0
    for _ in range(MAX_DEPTH + 1):
        holders = [
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        ]
        count += sum(map(len, holders))
        if count > MAX_VALUES:
            raise _too_many()
        level = [value for holder in holders for value in holder]
    if level:
        raise _too_deep()


def _mapping(pairs: Iterable[tuple[Any, Any]], place: str = "") -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise SetupError(f"a list or mapping is used as a name{place}; expected text.")
        if (name := str(key).strip()) in mapping:
            raise SetupError(f"duplicate name {name!r}{place}. Rename or remove one.")
        mapping[name] = value
    return mapping


def _yaml(data: bytes) -> Any:
    """Build the tree from the parser's events, so that depth is checked as it grows."""
    anchors: dict[str, Any] = {}
    documents: list[Any] = []
    unfinished: list[tuple[Any, list[Any]]] = [(None, documents)]
    merged = 0
    for event in yaml.parse(data, _LOADER):
        value: Any
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event, []))
            if len(unfinished) > MAX_DEPTH + 1:
                raise _too_deep()
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            event, value = unfinished.pop()
            if isinstance(event, yaml.MappingStartEvent):
                value = _yaml_mapping(value, event)
                if (merged := merged + len(value)) > MAX_VALUES:
                    raise _too_many()
        elif isinstance(event, yaml.ScalarEvent):
            value = Unquoted(event.value) if event.implicit[0] else event.value
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise SetupError(f"the alias *{event.anchor} has no finished anchor before it.")
            value = anchors[event.anchor]
        else:
            continue
        if event.anchor:
            anchors[event.anchor] = value
        unfinished[-1][1].append(value)
    documents = [document for document in documents if document != ""]
    if len(documents) > 1:
        raise SetupError(f"it has {len(documents)} documents, parted by '---'; expected one.")
    return documents[0] if documents else None


def _yaml_mapping(items: list[Any], start: Any) -> dict[str, Any]:
    place = f" in the mapping that starts on line {start.start_mark.line + 1}"
    mapping = _mapping(zip(items[::2], items[1::2], strict=True), place)
    bases = mapping.pop("<<", [])
    inherited: dict[str, Any] = {}
    for base in {id(b): b for b in (bases if isinstance(bases, list) else [bases])}.values():
        if not isinstance(base, dict):
            raise SetupError(f"'<<'{place} is not followed by a mapping to merge.")
        inherited.update((key, value) for key, value in base.items() if key not in inherited)
    return inherited | mapping
