"""The names of OpenSpiel's tasks, found without importing torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchspecs._extras import require
from torchspecs.simulators.openspiel.view import why_unplayable

if TYPE_CHECKING:
    import pyspiel


def kinds() -> dict[str, pyspiel.GameType]:
    """Every registered game, by its name."""
    games = require("pyspiel", "openspiel").registered_games()
    return {kind.short_name: kind for kind in games}


def names() -> list[str]:
    """The games, without the prefix."""
    usable = (kind for kind in kinds().values() if not why_unplayable(kind))
    # Some only wrap another game, or read one from a file. They work once they have parameters.
    return [kind.short_name for kind in usable if kind.default_loadable]


def has(name: str) -> bool:
    """Whether a task has this name. OpenSpiel's own form, `go(board_size=9)`, counts too."""
    return name.partition("(")[0].strip() in kinds()
