"""YAML, JSON and TOML as a tree of plain values, with no duplicate key and a bounded size."""

import json
import operator
import re
import tomllib
from collections.abc import Callable, Collection, Iterable
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from torchspecs.errors import SetupError, UnknownNameError, unknown_name

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels."
_TOO_MANY = f"with aliases expanded, it exceeds the limit of {MAX_VALUES:,} values."

_BASE_LOADER: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d{0,17})")
_FRACTION = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None, "": None}
# Common causes of a syntax error that the parser's message does not reveal.
_PASTED = {b"```": " Remove the ``` lines.", b"\xc2\xa0": " Replace its no-break spaces."}
_ADVICE = {
    "YAML": {**_PASTED, b"\t": " Indent with spaces, not tabs."},
    "JSON": {**_PASTED, b"": " JSON allows no comments and no comma before a closing bracket."},
    "TOML": _PASTED,
}


class Unquoted(str):
    """YAML text with no quotes. As a name it stays text, so that `no` and `1.10` survive."""


def typed(tree: object) -> Any:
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


def spelling(key: str) -> str:
    """A setting's name in lower case, with underscores."""
    return key.lower().replace("-", "_").replace(" ", "_")


def known_fields(
    tree: dict[str, Any], known: Collection[str], kind: str = "setting"
) -> dict[str, Any]:
    """The entries that are not blank, with their keys spelled as in `known`."""
    fields = {}
    for key, value in tree.items():
        if spelling(key) not in known:
            raise UnknownNameError(unknown_name(kind, key, known))
        if spelling(key) in fields:
            raise SetupError(f"{spelling(key)!r} is given twice. Keep one.")
        fields[spelling(key)] = value
    return {name: value for name, value in fields.items() if not _is_blank(value)}


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, Unquoted) and typed(value) is None)


def read_tree(file: Path, parse_float: Callable[[str], object] = float) -> Any:
    """Parse a file: as JSON or TOML if its name ends in .json or .toml, or else as YAML.

    `parse_float` reads the floats of JSON and TOML. Those of YAML are left `Unquoted`.
    """
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SetupError(f"it cannot be read: {getattr(error, 'strerror', error)}.") from error
    if len(data) > MAX_BYTES:
        raise SetupError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    kind = {".json": "JSON", ".toml": "TOML"}.get(file.suffix.lower(), "YAML")
    try:
        tree = _parse(data, kind, parse_float)
    except RecursionError:
        raise SetupError(_TOO_DEEP) from None
    except SetupError:
        raise
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise SetupError(f"it is not Unicode text: {error.reason}. Save it as UTF-8.") from error
    except (ValueError, yaml.YAMLError) as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, and may reach its own limit.
            raise SetupError(_TOO_DEEP) from None
        reason = " ".join(str(error).replace('in "<byte string>",', "at").split())
        advice = "".join(text for mark, text in _ADVICE[kind].items() if mark in data)
        reason = reason if data.strip() else "it is empty"
        raise SetupError(f"it is not valid {kind}: {reason}.{advice}") from error
    _check_extent(tree)
    return tree


def _check_extent(tree: object) -> None:
    level = [tree]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        holders: list[Collection[object]] = [one for one in level if isinstance(one, list)]
        holders += [one.values() for one in level if isinstance(one, dict)]
        count += sum(map(len, holders))
        if count > MAX_VALUES:
            raise SetupError(_TOO_MANY)
        level = [value for holder in holders for value in holder]
    if level:
        raise SetupError(_TOO_DEEP)


def _mapping(pairs: Iterable[tuple[object, object]], place: str = "") -> dict[str, object]:
    mapping = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise SetupError(f"a list or mapping is used as a name{place}; expected text.")
        name = str(key).strip()
        if name in mapping:
            raise SetupError(f"duplicate name {name!r}{place}. Rename or remove one.")
        mapping[name] = value
    return mapping


class _Loader(_BASE_LOADER, Composer):
    """PyYAML's composer, giving each node's value in place of the node. Tags are ignored."""

    # The Python composer: on deep nesting it raises RecursionError, where the C one crashes.
    check_node = Composer.check_node
    get_node = Composer.get_node

    def __init__(self, data: bytes) -> None:
        _BASE_LOADER.__init__(self, data)
        self.anchors = {}
        self._values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            return super().compose_node(parent, index)
        # Bound once the value is complete, so an anchor can be redefined but never contain itself.
        anchor = event.anchor
        event.anchor = None
        value = super().compose_node(parent, index).value
        if isinstance(event, yaml.ScalarEvent) and event.implicit[0]:
            value = Unquoted(value)
        elif isinstance(event, yaml.MappingStartEvent):
            pairs = value
            value = _merged(pairs, event.start_mark.line + 1 if event.start_mark else 1)
            self._values += len(value) - len(pairs)
        self._values += index is not None  # A key has no index.
        if self._values > MAX_VALUES:
            raise SetupError(_TOO_MANY)
        self.anchors[anchor] = value
        return value


def _parse(data: bytes, kind: str, parse_float: Callable[[str], object]) -> object:
    if kind == "JSON":
        return json.loads(data, object_pairs_hook=_mapping, parse_float=parse_float)
    if kind == "TOML":
        return tomllib.loads(data.decode("utf-8-sig"), parse_float=parse_float)
    return _yaml(data)


def _yaml(data: bytes) -> object:
    documents = [document for document in yaml.compose_all(data, _Loader) if document != ""]
    if len(documents) > 1:
        raise SetupError(f"it has {len(documents)} documents, separated by '---'; expected one.")
    return documents[0] if documents else None


def _merged(pairs: list[tuple[object, object]], line: int) -> dict[str, object]:
    """Apply `<<`. PyYAML's own merge reorders the keys, and grows exponentially when chained."""
    place = f" in the mapping that starts on line {line}"
    own = _mapping(pairs, place)
    given = own.pop("<<", [])
    bases = {id(base): base for base in (given if isinstance(given, list) else [given])}.values()
    if not all(isinstance(base, dict) for base in bases):
        raise SetupError(f"'<<'{place} is not followed by a mapping to merge.")
    # The first pass sets the order of the keys; the second lets the earliest base win.
    return reduce(operator.ior, [*bases, *reversed(bases), own], {})
