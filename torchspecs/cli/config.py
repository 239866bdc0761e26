"""`train --config`: the options in a YAML, JSON or TOML file, merged with the flags."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from torchspecs.cli import values
from torchspecs.cli.flags import FIELDS, FLAG_NAMES, is_switch
from torchspecs.errors import SetupError, TorchSpecsError, UnknownNameError
from torchspecs.games.opponents.names import is_name
from torchspecs.missions.file import mission_settings
from torchspecs.missions.parsing import Unquoted, read_tree, spelling, typed
from torchspecs.training.option_types import types_of, unknown_option
from torchspecs.training.options import Options

_KEYS = {"task": FieldInfo.from_annotation(str), **FIELDS}
_SYNONYMS = {flag: name for name, flag in FLAG_NAMES.items()}
_SYNONYMS |= {"env_args": "env_kwargs", "task_or_env": "task"}
_CODE = ("net", "mask_hook", "rule", "critic", "callback")
# A flag for one of a pair sets the file's value for the other aside.
_EXCLUDES = {"seed": "seeds", "seeds": "seed", "resume": "overwrite", "overwrite": "resume"}
_EXCLUDES |= {"central_critic": "central_critic_agents", "central_critic_agents": "central_critic"}


def with_config(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The file's options, and over them the flags that were given."""
    file = Path(os.path.expanduser(path))
    try:
        options = _read_options(read_tree(file, parse_float=_float), file.parent)
        for name in flags.keys() - {"env_kwargs"}:
            options.pop(name, None)
            is_on = flags[name] is not None and flags[name] is not False
            if name in _EXCLUDES and (is_on or name == "central_critic"):
                options.pop(_EXCLUDES[name], None)
        # Only now, since a flag may replace what cannot work here, such as a GPU.
        Options.of({name: options.get(name) for name in Options.model_fields})
    except TorchSpecsError as error:
        raise type(error)(f"config file {str(file)!r}: {error}") from error
    if any(":" in options.get(name, "") for name in ("task", "eval_env")):
        sys.path.append(str(file.parent.resolve()))
    merged = {**options, **flags}
    if "env_kwargs" in options:
        merged["env_kwargs"] = options["env_kwargs"] | flags.get("env_kwargs", {})
    return merged


def _float(text: str) -> float | Unquoted:
    """A float in JSON or TOML. One such as 100.000 keeps its spelling, as it does in YAML."""
    return Unquoted(text) if values.GROUPED.fullmatch(text) else float(text)


def _read_options(tree: object, folder: Path) -> dict[str, Any]:
    if not isinstance(tree, dict) or not tree:
        found = f"holds {typed(tree)!r:.60}" if tree else "is empty"
        raise SetupError(f"it {found}; expected one option per line, as in 'lr: 1e-3'.")
    options: dict[str, Any] = {}
    for key, given in tree.items():
        name, is_negated = _option_named(key)
        if _is_blank(given) or (isinstance(given, str) and values.is_nothing(given)):
            continue
        if name in options:
            raise SetupError(f"{name!r} is given twice, the second time as {key!r}. Keep one.")
        if is_negated:
            options[name] = not values.switch(key, str(given).strip())
        else:
            options[name] = _read_value(name, given, folder)
    return options


def _option_named(key: str) -> tuple[str, bool]:
    """The option that a key stands for, and whether the key is its opposite, as no-anneal is."""
    word = spelling(key.strip().lstrip("-"))
    name = _SYNONYMS.get(word, word)
    if name in _KEYS:
        return name, False
    positive = word.removeprefix("no_")
    positive = _SYNONYMS.get(positive, positive)
    if positive in FIELDS and is_switch(positive):
        return positive, True
    if word in _CODE:
        raise SetupError(f"{key!r} takes Python code, which a file cannot hold. Use ts.train.")
    if word in ("env", "env_id"):
        raise UnknownNameError(f"unknown option {key!r}. Did you mean 'task'?")
    raise UnknownNameError(unknown_option(key, _KEYS))


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, Unquoted) and not value)


def _read_value(name: str, given: object, folder: Path) -> object:
    """The value as `train` takes it, with its paths taken as relative to `folder`."""
    if name == "missions" and not isinstance(given, str):
        return mission_settings(given, folder)
    if name == "env_kwargs" and isinstance(given, dict):
        return _env_value("env_kwargs", given)
    if name == "env_kwargs" and isinstance(given, list):
        return values.env_kwargs(map(str, given))
    value = values.read(name, _KEYS[name], _as_flag_text(name, given), label=name)
    if isinstance(value, Path) or (name == "opponent" and _is_run(str(value), folder)):
        return folder / os.path.expanduser(str(value))
    return value


def _as_flag_text(name: str, given: object) -> str:
    items = given if isinstance(given, list) else [given]
    if any(isinstance(item, dict | list) for item in items):
        raise SetupError(f"{name} is {typed(given)!r:.60}; expected one value or a flat list.")
    if isinstance(given, list) and types_of(_KEYS[name]) in ((str,), (Path,)):
        raise SetupError(f"{name} is {typed(given)!r:.60}; expected one name.")
    # With the space, no comma of a list is taken for a decimal one.
    return ", ".join(map(str, items))


def _is_run(opponent: str, folder: Path) -> bool:
    """Any other text is a name, or a misspelt one that gets a suggestion."""
    is_path = len(Path(opponent).parts) > 1 or os.path.exists(folder / opponent)
    return is_path and not is_name(opponent)


def _env_value(label: str, tree: object) -> object:
    """The tree with its unquoted text read as --env-arg reads it."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            if key.isdecimal() and isinstance(value, Unquoted) and not value:  # As in {p: 0,5}.
                raise SetupError(
                    f"{label} has ',{key}' after a value, which is ambiguous: a comma ends an entry"
                    " there. Write a number as in 0.5 or 1_000."
                )
        return {key: _env_value(f"{label}.{key}", value) for key, value in tree.items()}
    if isinstance(tree, list):
        unquoted = [item if isinstance(item, Unquoted) else "" for item in tree]
        values.refuse_cut_number(label, ",".join(unquoted))
        return [_env_value(label, item) for item in tree]
    if _is_blank(tree):
        return None
    return values.env_value(label, str(tree)) if isinstance(tree, Unquoted) else tree
