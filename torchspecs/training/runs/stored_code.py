"""Finds the text in a run's options that may name code, which a run folder never chooses."""

import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torchspecs.errors import RunError
from torchspecs.training.options import Options
from torchspecs.training.runs.paths import worlds_of

# Reading these runs nothing. Any other file may be a program, a script or a pickle.
_DATA_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".toml", ".png", ".jpg", ".wav")
# Words that name a split or a mode, and often the user's own script too.
_SCRIPT_NAMES = ("train", "eval", "evaluate", "test", "play", "main")
_IN_A_MODULE = re.compile(r"([\w -]+)[.:]")


def taken_from_run(stored: Mapping[str, Any], given: Mapping[str, Any]) -> frozenset[str]:
    """The options that may name code, of those that `given` does not replace.

    They are "mask", "missions" and "env_kwargs.<name>".
    """
    names = {name for name in ("mask", "missions") if given.get(name) is None}
    arguments = stored.get("env_kwargs", {}).keys() - (given.get("env_kwargs") or {}).keys()
    return frozenset(names | {f"env_kwargs.{name}" for name in arguments})


def refuse_stored_arguments(options: Options, from_run: Collection[str]) -> None:
    """Raise if the run's own `env_kwargs` may make the simulator import or start something."""
    for name, value in options.env_kwargs.items():
        for text in _texts(value) if f"env_kwargs.{name}" in from_run else ():
            if what := _code_named_by(text):
                raise RunError(
                    f"this run gives its env {name}={value!r:.200}, which names {what}, and a run"
                    " folder never chooses code to run. If you trust it, give it again: --env-arg"
                    f" {name}=..., or env_kwargs={{{name!r}: ...}} in ts.train or ts.load_env."
                )


def refuse_stored_worlds(options: Options, from_run: Collection[str]) -> None:
    """The same for its scenarios. SMARTS unpickles the files in a world's folder."""
    for name, world in worlds_of(options.missions).items() if "missions" in from_run else ():
        if what := _code_named_by(world, is_path=True):
            raise RunError(
                f"this run's scenario {name!r} has the world {world!r:.200}, which names {what},"
                " and a run folder never chooses code to run. If you trust it, give the missions"
                " again: --missions FILE, or missions=... in ts.train or ts.load_env."
            )


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, Mapping):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _code_named_by(text: str, *, is_path: bool = False) -> str | None:
    if _names_a_module(text):
        return "a module"
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        # A word such as "data", or a map's tile such as ".", is a folder's name by chance.
        is_meant = is_path or (len(text) > 1 and bool(os.path.dirname(text)))
        files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        return "a folder that may hold code" if is_meant and not all(map(_is_data, files)) else None
    # An engine adds its platform's suffix to a game's path, so the file itself need not exist.
    if os.path.exists(path) or os.path.isdir(os.path.dirname(path)):
        return None if _is_data(path) else "a file that may be a program"
    return None


def _is_data(path: str) -> bool:
    is_executable = os.name == "posix" and os.access(path, os.X_OK)
    return path.lower().endswith(_DATA_SUFFIXES) and not is_executable


def _names_a_module(text: str) -> bool:
    """Whether it is "module:name" or "module.name", or a module that is yet to be imported."""
    if match := _IN_A_MODULE.match(text):
        return match[1] in sys.modules or importlib.util.find_spec(match[1]) is not None
    if not re.fullmatch(r"[\w -]+", text) or text in sys.modules:
        return False
    if text in _SCRIPT_NAMES or text in sys.stdlib_module_names:
        return False
    spec = importlib.util.find_spec(text)  # Of a top-level name, this imports nothing.
    return spec is not None and spec.origin is not None
