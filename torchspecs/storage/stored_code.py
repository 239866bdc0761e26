"""Keeps a run folder from choosing code, through text in its options that names some."""

import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torchspecs.errors import RunError
from torchspecs.storage.paths import worlds_of
from torchspecs.storage.trust import Entry, is_trusted, trust
from torchspecs.training.options import Options

# Reading these runs nothing. Any other file may be a program, a script or a pickle.
_DATA_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".toml", ".png", ".jpg", ".wav")


class _Text(NamedTuple):
    """Text that reaches the simulator: in the argument `name`, or as that scenario's world."""

    name: str
    text: str
    is_world: bool = False

    @property
    def option(self) -> str:
        return "missions" if self.is_world else f"env_kwargs.{self.name}"

    @property
    def module(self) -> str:
        """What would be imported first, if it were "module", "module.name" or "module:name"."""
        return re.split(r"[.:]", self.text)[0]

    @property
    def entry(self) -> Entry:
        """With the current folder, in which both a relative path and a module are looked for."""
        return self.option, os.path.normcase(_real_path(self.text))

    def refusal(self, what: str) -> RunError:
        found = f"this run gives its env {self.text!r:.200} in `{self.name}`"
        again = f"--env-arg {self.name}=..., or env_kwargs={{{self.name!r}: ...}}"
        if self.is_world:
            found = f"this run's scenario {self.name!r} has the world {self.text!r:.200}"
            again = "--missions FILE, or missions=..."
        return RunError(
            f"{found}, which names {what}, and a run folder never chooses code to run. If you trust"
            f" it, give it again: {again} in ts.train or ts.load_env."
        )


class _ImportGuard:
    """A finder for `sys.meta_path` that stops the import of a module which stored text names."""

    def __init__(self, texts: list[_Text]) -> None:
        self._texts = {one.module: one for one in texts}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._texts:
            raise self._texts[name].refusal("a module")


def taken_from_run(stored: Mapping[str, Any], given: Mapping[str, Any]) -> frozenset[str]:
    """The options that may name code, of those that `given` does not replace.

    They are "mask", "missions" and "env_kwargs.<name>".
    """
    names = {name for name in ("mask", "missions") if given.get(name) is None}
    arguments = stored.get("env_kwargs", {}).keys() - (given.get("env_kwargs") or {}).keys()
    return frozenset(names | {f"env_kwargs.{name}" for name in arguments})


def trust_given_options(options: Options, from_run: Collection[str]) -> None:
    """Note the code that the user has named, so that their own runs open without a question."""
    given = [one for one in _texts_of(options) if one.option not in from_run]
    trust(one.entry for one in given if _may_name_code(one))
    if isinstance(options.mask, str) and "mask" not in from_run:
        trust([("mask", options.mask)])


@contextmanager
def refusing_stored_code(options: Options, from_run: Collection[str]) -> Iterator[None]:
    """Around the building of an env, which the text in the options `from_run` must not misuse.

    A word such as "train" is often a module's name by chance, so it is refused only on import.
    """
    stored = [one for one in _texts_of(options) if one.option in from_run]
    words = []
    for one in dict.fromkeys(stored):
        if not _may_name_code(one) or is_trusted(one.entry):
            continue
        if what := _code_named_by(one):
            raise one.refusal(what)
        words.append(one)
    if not words:
        yield
        return
    guard = _ImportGuard(words)
    sys.meta_path.insert(0, guard)
    try:
        yield
    finally:
        sys.meta_path.remove(guard)


def _texts_of(options: Options) -> Iterator[_Text]:
    for name, value in options.env_kwargs.items():
        for text in _strings_in(value):
            yield _Text(name, text)
    for name, world in worlds_of(options.missions).items():
        yield _Text(name, world.strip(), is_world=True)


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, Mapping):
        yield from _strings_in([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings_in(item)


def _may_name_code(one: _Text) -> bool:
    return _is_module(one.module) or _code_named_by(one) is not None


def _code_named_by(one: _Text) -> str | None:
    path = os.path.expanduser(one.text)
    if one.module != one.text and _is_module(one.module):
        is_data_file = one.text.removeprefix(one.module).lower() in _DATA_SUFFIXES
        return None if is_data_file and _is_data(path) else "a module"
    # A world is loaded at each reset, where no import is watched.
    if one.is_world and one.text not in sys.modules and _is_module(one.module):
        return "a module"
    if os.path.isdir(path):
        # SMARTS unpickles the files of a world. A map's tile such as "." is a folder by chance.
        is_meant = one.is_world or (len(one.text) > 1 and bool(os.path.dirname(one.text)))
        files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        return "a folder that may hold code" if is_meant and not all(map(_is_data, files)) else None
    # An engine adds its platform's suffix to a game's path, so the file itself need not exist.
    if os.path.exists(path) or os.path.isdir(os.path.dirname(path)):
        return None if _is_data(path) else "a file that may be a program"
    return None


def _is_data(path: str) -> bool:
    is_executable = os.name == "posix" and os.access(path, os.X_OK)
    return path.lower().endswith(_DATA_SUFFIXES) and not is_executable


def _is_module(name: str) -> bool:
    """Asking for a top-level name imports nothing."""
    return bool(name) and (name in sys.modules or importlib.util.find_spec(name) is not None)


def _real_path(text: str) -> str:
    return os.path.realpath(os.path.expanduser(text).replace("\0", ""))
