"""Uses of PettingZoo's internals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gymnasium.utils import EzPickle

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

_CONVERTER = "turn_based_aec_to_parallel_wrapper"
_CHECKING_WRAPPERS = {
    "AssertOutOfBoundsWrapper",
    "OrderEnforcingWrapper",
    "TerminateIllegalWrapper",
}


def without_checks(game: AECEnv | ParallelEnv) -> AECEnv:
    """The game below the wrappers that only relay its attributes, which takes as long as a move."""
    return without_checks(game.env) if type(game).__name__ in _CHECKING_WRAPPERS else game


def game_in_turns(env: AECEnv | ParallelEnv) -> AECEnv | None:
    """The turn-based game that `turn_based_aec_to_parallel` made into `env`, or None."""
    if any(cls.__name__ == _CONVERTER for cls in type(env).__mro__):
        return env.aec_env
    inner = vars(env).get("env")
    return game_in_turns(inner) if hasattr(inner, "possible_agents") else None


def is_bare_converter(env: AECEnv | ParallelEnv) -> bool:
    """Whether `env` is the result of `turn_based_aec_to_parallel`, with nothing added."""
    return type(env).__name__ == _CONVERTER


def position(owner: object) -> Iterator[tuple[object, dict[str, object]]]:
    """The attributes of a classic game, which itself pickles only its constructor's arguments."""
    if isinstance(owner, EzPickle) and _module(owner).startswith(("pettingzoo.classic", "shimmy")):
        kept = {k: v for k, v in vars(owner).items() if not _module(v).startswith("pygame")}
        yield owner, kept
        for value in kept.values():
            yield from position(getattr(value, "unwrapped", None))


def _module(value: object) -> str:
    return type(value).__module__
