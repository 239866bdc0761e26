"""Uses of PettingZoo's internals."""

from collections.abc import Iterator
from typing import Any

from gymnasium.utils import EzPickle

_CHECKING_WRAPPERS = {
    "AssertOutOfBoundsWrapper",
    "OrderEnforcingWrapper",
    "TerminateIllegalWrapper",
}


def without_checks(game: Any) -> Any:
    """The game below the wrappers that only relay its attributes, which takes as long as a move."""
    return without_checks(game.env) if type(game).__name__ in _CHECKING_WRAPPERS else game


def position(owner: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The attributes of a classic game, which itself pickles only its constructor's arguments."""
    if isinstance(owner, EzPickle) and _module(owner).startswith(("pettingzoo.classic", "shimmy")):
        kept = {k: v for k, v in vars(owner).items() if not _module(v).startswith("pygame")}
        yield owner, kept
        for value in kept.values():
            yield from position(getattr(value, "unwrapped", None))


def _module(value: Any) -> str:
    return type(value).__module__
