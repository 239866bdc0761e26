"""`train --config`: the options in a YAML, JSON or TOML file, merged with the flags."""

import dataclasses
import inspect
import os
import sys
import typing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchspecs.cli import values
from torchspecs.errors import SetupError, TorchSpecsError, UnknownNameError
from torchspecs.games.opponents.names import is_name
from torchspecs.missions.file import mission_settings
from torchspecs.missions.parsing import known_fields, read_tree, spelling, typed
from torchspecs.training.options import Options
from torchspecs.training.trainer import train

_CODE = ("net", "mask_hook", "rule", "critic", "callback")
_TEXT = ("task", "eval_env", "ray", "out", "init", "opponent")
_PATHS = ("out", "init", "missions")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_FLAG_NAMES = {"env_arg": "env_kwargs", "env_args": "env_kwargs", "task_or_env": "task"}
# Stable-Baselines3's names are too far from ours for a spelling suggestion to find the right one.
_OTHERS_NAMES = {
    "learning_rate": "lr",
    "total_timesteps": "frames",
    "n_envs": "num_envs",
    "n_steps": "steps",
    "batch_size": "minibatch",
    "n_epochs": "epochs",
    "gae_lambda": "lmbda",
    "clip_range": "clip",
    "ent_coef": "entropy",
    "net_arch": "hidden",
    "learning_starts": "warmup",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "env": "task",
    "env_id": "task",
}
# A flag for one of a pair sets the file's value for the other aside.
_RIVALS = {"seed": "seeds", "seeds": "seed", "resume": "overwrite", "overwrite": "resume"}
_OPTIONS = {field.name for field in dataclasses.fields(Options)}


def with_config(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The file's options, and over them the flags that were given."""
    file = Path(os.path.expanduser(path))
    try:
        options = _options(read_tree(file), file.parent)
        for name in flags.keys() - {"env_kwargs"}:
            options.pop(name, None)
            options.pop(_RIVALS.get(name, name), None)
        # Only now, since a flag may replace what cannot work here, such as a GPU.
        Options.of({name: value for name, value in options.items() if name in _OPTIONS})
    except TorchSpecsError as error:
        raise type(error)(f"config file {str(file)!r}: {error}") from error
    if any(":" in options.get(name, "") for name in ("task", "eval_env")):
        sys.path.append(str(file.parent.resolve()))
    merged = {**options, **flags}
    if "env_kwargs" in options:
        merged["env_kwargs"] = options["env_kwargs"] | flags.get("env_kwargs", {})
    return merged


def _types() -> dict[str, set[Any]]:
    """The types that each key may have, read from `train` so that a new option needs no entry."""
    parameters = inspect.signature(train).parameters.values()
    hints = {each.name: each.annotation for each in parameters if each.kind == each.KEYWORD_ONLY}
    hints = {"task": str, "seeds": list, **typing.get_type_hints(Options), "json": bool} | {
        name: hint for name, hint in hints.items() if name not in (*_OPTIONS, *_CODE)
    }
    return {
        name: {*(typing.get_args(hint) or [hint])} - {type(None)} for name, hint in hints.items()
    }


def _options(tree: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(tree, dict) or not tree:
        found = f"holds {typed(tree)!r:.60}" if tree else "is empty"
        raise SetupError(f"it {found}; expected one option per line, as in 'lr: 1e-3'.")
    types, options = _types(), {}
    switches = [name for name, kinds in types.items() if bool in kinds and name != "mask"]
    for key, given in tree.items():
        word = _word(key)
        negated = word.startswith("no_") and word[3:] in switches
        name = word[3:] if negated else _FLAG_NAMES.get(word, word)
        # One entry at a time, so that a suggestion quotes the key as it was typed.
        for value in known_fields(
            {name if name in types else key: given}, types, "option"
        ).values():
            if name in options:
                raise SetupError(f"{name!r} is given twice, the second time as {key!r}. Keep one.")
            read = _switch if name in switches else _value
            value = read(name, value, {bool} if negated else types[name])
            options[name] = not value if negated else _located(name, value, folder)
    return options


def _word(key: str) -> str:
    word = spelling(key.strip().lstrip("-"))
    if word in _CODE:
        raise SetupError(f"{key!r} takes Python code, which a file cannot hold. Use ts.train.")
    if word in _OTHERS_NAMES:
        raise UnknownNameError(f"unknown option {key!r}. Did you mean {_OTHERS_NAMES[word]!r}?")
    return word


def _switch(name: str, value: Any, kinds: set[Any]) -> bool | str:
    if (word := str(value).strip().lower()) not in _SWITCHES and str not in kinds:
        raise SetupError(f"{name} is {typed(value)!r:.60}; expected true or false.")
    return _SWITCHES.get(word, word)


def _value(name: str, value: Any, kinds: set[Any]) -> Any:
    """The value as `train` takes it, from the file's own form or from a flag's text."""
    items = value if isinstance(value, list) else [value]
    if name == "missions":
        return value
    if name == "env_kwargs":
        return typed(value) if isinstance(value, dict) else values.env_kwargs(map(str, items))
    if isinstance(value, dict) or any(isinstance(item, dict | list) for item in items):
        raise SetupError(f"{name} is {typed(value)!r:.60}; expected one value or a flat list.")
    text = ",".join(map(str, items)).strip()
    if name in _TEXT:
        if isinstance(value, list) or not text:
            raise SetupError(f"{name} is {typed(value)!r:.60}; expected one name.")
        return text
    if name in ("mlp_keys", "cnn_keys"):
        return values.names([text]) or []
    if name in values.READERS:
        # A list has no decimal commas.
        return values.READERS[name](name, text.replace(",", ", ") if items is value else text)
    if name == "mask":
        return values.mask_place(text)
    if kinds <= {int, float} and not isinstance(typed(value), int):
        with suppress(ValueError):
            return float(text)  # In quotes too, and 100_000.
    if kinds <= {int, float} and isinstance(typed(value), bool):
        raise SetupError(f"{name} is {text!r}; expected a number.")
    return None if text.lower() == "none" else typed(value)


def _is_path(text: str, folder: Path) -> bool:
    """Any other text is a misspelt name, which gets a suggestion."""
    return len(Path(text).parts) > 1 or os.path.exists(folder / text)


def _located(name: str, value: Any, folder: Path) -> Any:
    """`value`, with its paths taken as relative to the config file."""
    is_run = name == "opponent" and isinstance(value, str) and not is_name(value)
    if (name in _PATHS and isinstance(value, str)) or (is_run and _is_path(value, folder)):
        return folder / os.path.expanduser(value.strip())
    return mission_settings(value, folder) if name == "missions" else value
