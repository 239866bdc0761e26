"""`openspiel/<game>`: every game of OpenSpiel's whose players see a tensor."""

from __future__ import annotations

from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING

from torchspecs._extras import require
from torchspecs.errors import SetupError, unknown_name
from torchspecs.simulators.openspiel.adapter import OpenSpielBatch
from torchspecs.simulators.openspiel.task_names import kinds
from torchspecs.tasks.self_play import ANY_GAME, CONNECT_FOUR, TIC_TAC_TOE
from torchspecs.tasks.task import Task

if TYPE_CHECKING:
    import pyspiel

_PPO_DEFAULTS = {"connect_four": {**CONNECT_FOUR, "frames": 3_000_000}, "tic_tac_toe": TIC_TAC_TOE}


def task(name: str) -> Task:
    """The task for a name that `task_names.has`."""
    defaults = _PPO_DEFAULTS.get(name.partition("(")[0].strip(), ANY_GAME)
    return Task(partial(_build, name), tuned={"ppo": defaults}, render_kwargs={})


def _build(text: str, num_envs: int | None, **kwargs: object) -> OpenSpielBatch:
    pyspiel = require("pyspiel", "openspiel")
    try:
        given = {**pyspiel.game_parameters_from_string("".join(text.split())), **kwargs}
        kind = kinds()[given.pop("name")]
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
