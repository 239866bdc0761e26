"""PPO's settings for board and card games."""

from typing import Any

_ANY_GAME = {"num_envs": 64, "steps": 64, "minibatch": 512, "epochs": 3, "hidden": (128, 128)}
_BY_GAME: dict[str, dict[str, Any]] = {}


def self_play_defaults(game: str) -> dict[str, Any]:
    """For a game by OpenSpiel's name."""
    return {**_ANY_GAME, **_BY_GAME.get(game, {})}
