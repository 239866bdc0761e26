"""`openspiel/<game>`: every game of OpenSpiel's whose players see a tensor."""

from __future__ import annotations

from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING

from torchspecs._extras import require
from torchspecs.errors import SetupError, unknown_name
from torchspecs.simulators.openspiel.adapter import OpenSpielBatch
from torchspecs.simulators.openspiel.view import why_unplayable
from torchspecs.tasks.self_play import ANY_GAME, CONNECT_FOUR, TIC_TAC_TOE
from torchspecs.tasks.task import Task

if TYPE_CHECKING:
    import pyspiel

_PPO_DEFAULTS = {"connect_four": {**CONNECT_FOUR, "frames": 3_000_000}, "tic_tac_toe": TIC_TAC_TOE}


def _kinds() -> dict[str, pyspiel.GameType]:
    games = require("pyspiel", "openspiel").registered_games()
    return {kind.short_name: kind for kind in games}


def names() -> list[str]:
    """The games, without the prefix."""
    usable = (kind for kind in _kinds().values() if not why_unplayable(kind))
    # Some only wrap another game, or read one from a file. They work once they have parameters.
    return [kind.short_name for kind in usable if kind.default_loadable]


def has(name: str) -> bool:
    """Whether `task` takes this name. OpenSpiel's own form, `go(board_size=9)`, counts too."""
    return name.partition("(")[0].strip() in _kinds()


def task(name: str) -> Task:
    """The task for a name that it `has`."""
    defaults = _PPO_DEFAULTS.get(name.partition("(")[0].strip(), ANY_GAME)
    return Task(partial(_build, name), tuned={"ppo": defaults}, render_kwargs={})


def _build(text: str, num_envs: int | None, **kwargs: object) -> OpenSpielBatch:
    pyspiel = require("pyspiel", "openspiel")
    try:
        given = {**pyspiel.game_parameters_from_string("".join(text.split())), **kwargs}
        kind = _kinds()[given.pop("name")]
        parameters = {key: _typed(kind, key, value) for key, value in given.items()}
        adapter = OpenSpielBatch([pyspiel.load_game(kind.short_name, parameters)] * (num_envs or 1))
    except (pyspiel.SpielError, LookupError, TypeError) as error:
        raise SetupError(
            f"OpenSpiel could not load {text!r:.100} with the parameters {kwargs!r:.200}:"
            f" {error!s:.300}. OpenSpiel's list of games describes the parameters of each."
        ) from error
    adapter.batched = num_envs is not None
    return adapter


def _typed(kind: pyspiel.GameType, name: str, value: object) -> object:
    """A parameter in the type of its default: OpenSpiel refuses 7 for 7.0, and 3 for "3"."""
    defaults = kind.parameter_specification
    if name not in defaults:
        raise SetupError(unknown_name(f"parameter of {kind.short_name}", name, defaults))
    default = defaults[name]
    if isinstance(default, dict) and isinstance(value, str):
        return require("pyspiel", "openspiel").game_parameters_from_string(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        whole = isinstance(value, Integral) or float(value).is_integer()
        if type(default) in (float, str) or (type(default) is int and whole):
            return type(default)(value)
    return value
