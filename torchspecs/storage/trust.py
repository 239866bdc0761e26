"""The user's own list of the paths, modules and methods that they have given to `train`.

A run folder cannot show who wrote it, so this list lies outside of it.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# An option's name, and the path or the name that it was given.
Entry = tuple[str, str]


def is_trusted(entry: Entry) -> bool:
    """Whether the user has trained with this on this machine."""
    try:
        return json.dumps(entry) in _file().read_text(encoding="ascii").splitlines()
    except (OSError, UnicodeError):
        return False


def trust(entries: Iterable[Entry]) -> None:
    """Add to the list. Where it cannot be written, the user is asked for the option again."""
    for entry in entries:
        if not is_trusted(entry):
            with suppress(OSError):
                _append(json.dumps(entry))


def _append(line: str) -> None:
    file = _file()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a", encoding="ascii") as lines:  # Runs side by side keep each other's lines.
        lines.write(f"{line}\n")


def _file() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "torchspecs", "trusted.jsonl")
