"""Reads a YAML or JSON mission file into keyword arguments for `with_missions`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchspecs.errors import SetupError, TorchSpecsError, UnknownNameError, unknown_name
from torchspecs.missions.parsing import known_fields, read_tree, spelling, typed
from torchspecs.missions.scenarios import read_scenarios

_VERSION = 1
_SETTINGS = ("missions", "scenarios", "strategy", "allow_repeats", "pinned", "weights", "version")

# Keyword arguments for `with_missions`, which checks their values.
Settings = dict[str, Any]


def read_mission_file(path: str | os.PathLike[str]) -> Settings:
    """The file's settings as plain data, which a checkpoint can hold."""
    file = Path(os.path.expanduser(path))
    try:
        settings = mission_settings(read_tree(file), file.parent)
        read_scenarios(settings.get("missions"), settings.get("scenarios"))
    except TorchSpecsError as error:
        raise type(error)(f"mission file {str(file)!r}: {error}") from error
    return settings


def as_settings(missions: object) -> Settings:
    """Keyword arguments for `with_missions`, from those, a file, or the missions alone."""
    if isinstance(missions, str | os.PathLike):
        return read_mission_file(missions)
    if not (isinstance(missions, Mapping) and {"missions", "scenarios"} & set(missions)):
        return {"missions": missions}
    for name in missions.keys() - {*_SETTINGS[:-1], "seed"}:
        raise UnknownNameError(unknown_name("mission setting", name, _SETTINGS[:-1]))
    return dict(missions)


def mission_settings(tree: object, folder: Path) -> Settings:
    """The same from a parsed file, whose paths are relative to `folder`."""
    if not isinstance(tree, dict) or not {"missions", "scenarios"} & set(map(spelling, tree)):
        _refuse_stray_settings(tree)
        return {"missions": _missions(tree)}
    fields = known_fields(tree, _SETTINGS)
    version = typed(fields.pop("version", _VERSION))
    if str(version).removesuffix(".0") != str(_VERSION):
        raise SetupError(f"its version is {version!r:.20}; this torchspecs reads {_VERSION}.")
    settings: Settings = {
        name: typed(fields[name]) for name in ("strategy", "allow_repeats") if name in fields
    }
    if "missions" in fields:
        settings["missions"] = _missions(fields["missions"])
    if "scenarios" in fields:
        named = _by_name(fields["scenarios"], "scenario")
        settings["scenarios"] = {name: _scenario(name, s, folder) for name, s in named.items()}
    if "pinned" in fields:
        if not isinstance(fields["pinned"], dict):
            raise SetupError(f"pinned is {fields['pinned']!r:.60}; expected {{agent: mission}}.")
        settings["pinned"] = {
            agent: _name(name, f"the mission that {agent!r} is pinned to")
            for agent, name in fields["pinned"].items()
        }
    if "weights" in fields:
        settings["weights"] = typed(fields["weights"])
    return settings


def _refuse_stray_settings(tree: object) -> None:
    """In a file of only missions, a setting would be mistaken for a mission."""
    if not isinstance(tree, dict):
        return
    for key, value in tree.items():
        # A mission may be called "weights", unless it maps the other missions' names.
        is_weights = isinstance(value, dict) and bool(value) and value.keys() <= tree.keys()
        if spelling(key) in _SETTINGS and (spelling(key) != "weights" or is_weights):
            others = [name for name in tree if spelling(name) not in _SETTINGS]
            raise SetupError(
                f"it has the setting {key!r} but no 'missions' or 'scenarios'; its other keys are"
                f" {others!r:.100}. Put the missions under 'missions'."
            )


def _by_name(tree: object, kind: str) -> dict[str, object]:
    """A mapping, or a list of entries with a "name" each, as a mapping."""
    if not isinstance(tree, dict | list) or not tree:
        found = "empty" if not tree else f"{tree!r:.60}"
        raise SetupError(f"the {kind}s are {found}; expected 'name: {kind}' for each.")
    if isinstance(tree, dict):
        return tree
    named = {}
    for index, entry in enumerate(tree):
        keys = [key for key in entry if key.lower() == "name"] if isinstance(entry, dict) else []
        name = _name(entry[keys[0]], f"{kind} {index + 1}") if keys else str(index)
        if name in named:
            raise SetupError(f"duplicate {kind} name {name!r}. Give each a name of its own.")
        named[name] = {k: v for k, v in entry.items() if k != keys[0]} if keys else entry
    return named


def _name(value: object, owner: str) -> str:
    if typed(value) is None or isinstance(value, dict | list) or not str(value).strip():
        found = "empty" if not typed(value) else f"{value!r:.60}"
        raise SetupError(f"the name of {owner} is {found}; expected text. Give it a name.")
    return str(value).strip()


def _missions(tree: object) -> dict[str, object]:
    return {name: typed(mission) for name, mission in _by_name(tree, "mission").items()}


def _scenario(name: str, tree: object, folder: Path) -> dict[str, object]:
    if not isinstance(tree, dict) or "missions" not in map(spelling, tree):
        raise SetupError(f"scenario {name!r} lacks the field 'missions'. Put its missions there.")
    fields = known_fields(tree, ("missions", "world"))
    scenario: dict[str, object] = {"missions": _missions(fields.get("missions"))}
    if "world" in fields:
        world = fields["world"]
        # Store a folder beside the file by its full path: a run may be resumed from anywhere.
        beside = isinstance(world, str) and os.path.isdir(folder / world)
        scenario["world"] = str((folder / world).resolve()) if beside else typed(world)
    return scenario
