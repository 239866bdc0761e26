"""The format of a run's `.pt` files, and the migration of older ones."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from torchspecs._files import atomic_path
from torchspecs.algorithms.registry import ALGORITHMS
from torchspecs.errors import RunError
from torchspecs.missions.scenarios import read_scenarios
from torchspecs.networks.shaped.choice import NETWORKS
from torchspecs.storage.paths import with_absolute_paths, with_relative_paths

FORMAT, VERSION = "torchspecs-run", 2
_FIELDS = {"task", "options", "needs", "specs", "policy", "learner", "progress"}
_IS_A_FOLDER = 0x10  # In a zip entry's attributes. torch then reads nothing, and says nothing.


def write_archive(path: Path, content: dict[str, Any]) -> None:
    """Replace a file atomically."""
    content = with_relative_paths(content, path.parent)
    with atomic_path(path, RunError) as scratch, scratch.open("wb") as file:
        try:
            torch.save({"format": FORMAT, "version": VERSION, **content}, file)
        except RuntimeError as error:  # On a full disk, torch then fails to close the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_archive(path: Path) -> dict[str, Any]:
    """A file's content, of a version that we know. Nothing in the file is executed."""
    problem = (
        "is truncated or damaged, or is not a torchspecs checkpoint. Copy it again from where it"
        " was trained."
    )
    try:
        # torch reads the archive without its checksums, so damage would pass as weights.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() or any(e.external_attr & _IS_A_FOLDER for e in archive.infolist()):
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise RunError(f"cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # Each damaged field has an error of its own.
        raise RunError(f"{path} {problem}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise RunError(
            f"{path} is not a torchspecs checkpoint. Give the folder that `train` wrote."
        )
    if content.get("version") not in (1, VERSION):
        raise RunError(
            f"{path} has format version {content.get('version')!r}, newer than the {VERSION} that"
            " this torchspecs reads. Upgrade torchspecs."
        )
    if not _has_plain_settings(content):
        raise RunError(f"{path} is damaged: its settings are not those that `train` writes.")
    return with_absolute_paths(content, path.parent)


def _has_plain_settings(content: dict[str, Any]) -> bool:
    """`weights_only` still loads some classes and functions, which a task or a mask would call."""
    options = content.get("options")
    if not isinstance(options, dict) or not _is_plain(options):
        return False
    return (
        all(isinstance(content.get(name), str | bool | None) for name in ("eval_env", "init"))
        and isinstance(content.get("task"), str | None)
        and isinstance(options.get("opponent"), str | None)
        and isinstance(options.get("env_kwargs", {}), dict)
        and isinstance(options.get("missions"), dict | list | tuple | None)
    )


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return _is_plain([*value, *value.values()])
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint in the newest format. It has a "history" if metrics.csv may not."""
    content = read_archive(path)
    if missing := (_FIELDS if content["version"] == 1 else {*_FIELDS, "critics"}) - set(content):
        raise RunError(f"{path} is damaged: it lacks {sorted(missing)}.")
    if content["version"] == 1:
        _upgrade_from_1(content)
    content["options"].setdefault("network", "mlp")
    kinds = {design[0] for design in content.setdefault("networks", {}).values()}
    if unknown := kinds.difference(NETWORKS):
        raise RunError(
            f"{path} was trained with the network {min(unknown)!r:.40}, which this torchspecs"
            " lacks. Upgrade torchspecs."
        )
    if (algorithm := str(content["options"]["algorithm"])) not in ALGORITHMS:
        raise RunError(
            f"{path} was trained with the algorithm {algorithm!r:.40}, and this torchspecs has"
            f" only {list(ALGORITHMS)}. Upgrade torchspecs."
        )
    return content


def _upgrade_from_1(content: dict[str, Any]) -> None:
    """Format 1 had only PPO, on raw observations, with critics that ignored a global state."""
    options, learner = content["options"], content["learner"]
    options |= {"algorithm": "ppo", "normalize": False}
    options["central_critic"] = options.get("central_critic") and "agents"
    content["history"] = content["progress"].pop("history")
    if given := options.get("missions"):  # It has the names only if `train` was given the missions.
        queue = read_scenarios(given.get("missions"), given.get("scenarios"))
        content["specs"]["missions"] = {one.name: list(one.missions) for one in queue}
    critics: dict[str, dict[str, Any]] = {}
    for old, new in (("critics", "net"), ("scales", "scale")):
        for key, value in learner.pop(old).items():
            group, _, name = key.partition(".")
            critics.setdefault(group, {})[f"{new}.{name}"] = value
    content["critics"] = list(critics.values())
