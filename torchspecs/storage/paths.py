"""The paths in a checkpoint. They are relative to its folder, so that runs move together."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchspecs.games.opponents.names import is_name

# The entry that marks such a checkpoint. It lists the scenarios whose `world` is a path.
_WORLDS = "relative_worlds"


def with_relative_paths(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`content` as it is stored in `folder`. It does not give the user's home folder away."""
    here = folder.resolve()
    home = Path(os.path.realpath(os.path.expanduser("~")))

    def relative(text: str) -> str:
        path = Path(text).expanduser().resolve()
        if path.is_relative_to(home) and not here.is_relative_to(home):
            return f"~/{path.relative_to(home).as_posix()}"
        if path.anchor != here.anchor:  # Another drive.
            return str(path)
        return f"./{Path(os.path.relpath(path, here)).as_posix()}"

    worlds = worlds_of(content["options"].get("missions"))
    scenarios = [name for name, world in worlds.items() if os.path.isabs(world)]
    return {**_converted(content, relative, scenarios), _WORLDS: scenarios}


def with_absolute_paths(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The reverse of `with_relative_paths`."""
    if _WORLDS not in content:
        return content

    def absolute(text: str) -> str:
        return os.path.normpath(folder.resolve() / os.path.expanduser(text))

    return _converted(content, absolute, content[_WORLDS])


def worlds_of(missions: object) -> dict[str, str]:
    """The `world` of each scenario in the option `missions`, where that is text."""
    scenarios = missions.get("scenarios") if isinstance(missions, dict) else None
    return {
        name: scenario["world"]
        for name, scenario in (scenarios.items() if isinstance(scenarios, dict) else ())
        if isinstance(scenario, dict) and isinstance(scenario.get("world"), str)
    }


def _converted(
    content: dict[str, Any], convert: Callable[[str], str], with_paths: list[str]
) -> dict[str, Any]:
    options = dict(content["options"])
    converted = {**content, "options": options}
    if options.get("opponent") and not is_name(options["opponent"]):
        options["opponent"] = convert(options["opponent"])
    if isinstance(content.get("init"), str):
        converted["init"] = convert(content["init"])
    if worlds := worlds_of(options.get("missions")):
        scenarios = dict(options["missions"]["scenarios"])
        for name, world in worlds.items():
            if name in with_paths:
                scenarios[name] = {**scenarios[name], "world": convert(world)}
        options["missions"] = {**options["missions"], "scenarios": scenarios}
    return converted
