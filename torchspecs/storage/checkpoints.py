"""The format of a run's `.pt` files."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from torchspecs._files import atomic_path
from torchspecs.algorithms.registry import ALGORITHMS
from torchspecs.errors import RunError
from torchspecs.networks.shaped.choice import NETWORKS
from torchspecs.storage.migrations.runs import upgrade_checkpoint, upgrade_header
from torchspecs.storage.paths import with_absolute_paths, with_relative_paths

FORMAT = "torchspecs-run"
VERSION = 2
_OF_EVERY_FILE = ("task", "options", "needs", "specs")
_OF_A_CHECKPOINT = ("policy", "learner", "progress")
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
    """A file's content, with a header of the newest format. Nothing in the file is executed."""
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
    _require_entries(path, content, _OF_EVERY_FILE)
    content = with_absolute_paths(content, path.parent)
    upgrade_header(content)
    return content


def _require_entries(path: Path, content: dict[str, Any], names: tuple[str, ...]) -> None:
    if missing := sorted(set(names) - set(content)):
        raise RunError(f"{path} is damaged: it lacks {missing}.")


def _has_plain_settings(content: dict[str, Any]) -> bool:
    """`weights_only` still loads some classes and functions, which a task or a mask would call."""
    options = content.get("options")
    if not isinstance(options, dict) or not _is_plain(options):
        return False
    return (
        all(isinstance(content.get(name), str | bool | None) for name in ("eval_env", "init"))
        and isinstance(content.get("task"), str | None)
        and isinstance(content.get("specs", {}), dict)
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
    _require_entries(path, content, _OF_A_CHECKPOINT)
    upgrade_checkpoint(content, path.parent)
    _require_entries(path, content, ("critics",))
    kinds = {network[0] for network in content["networks"].values()}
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
