"""`openspiel/<game>`: every game of OpenSpiel's whose players see a tensor."""

from functools import partial
from numbers import Integral, Real
from typing import Any

from torchspecs._extras import require
from torchspecs.envs.openspiel.adapter import OpenSpielBatch
from torchspecs.envs.openspiel.view import why_unplayable
from torchspecs.errors import SetupError, unknown_name
from torchspecs.tasks.self_play import self_play_defaults
from torchspecs.tasks.task import Task


def _kinds() -> dict[str, Any]:
    games = require("pyspiel", "openspiel").registered_games()
    return {kind.short_name: kind for kind in games}


def names() -> list[str]:
    """The games, without the prefix."""
    return [name for name, kind in _kinds().items() if not why_unplayable(kind)]


def has(name: str) -> bool:
    """Whether `task` takes this name. OpenSpiel's own form, `go(board_size=9)`, counts too."""
    return name.partition("(")[0].strip() in _kinds()


def task(name: str) -> Task:
    """The task for a name that it `has`."""
    defaults = self_play_defaults(name.partition("(")[0].strip())
    return Task(partial(_build, name), tuned={"ppo": defaults}, render_kwargs={})


def _build(text: str, num_envs: int | None, **kwargs: Any) -> OpenSpielBatch:
    pyspiel = require("pyspiel", "openspiel")
    try:
        given = {**pyspiel.game_parameters_from_string("".join(text.split())), **kwargs}
        kind = _kinds()[given.pop("name")]
        parameters = {key: _typed(kind, key, value) for key, value in given.items()}
        adapter = OpenSpielBatch([pyspiel.load_game(kind.short_name, parameters)] * (num_envs or 1))
    except (pyspiel.SpielError, LookupError, TypeError) as error:
        raise SetupError(
            f"OpenSpiel could not load {text!r:.100} with the parameters {kwargs!r:.200}:"
            f" {error!s:.300}. Correct them; OpenSpiel's list of games describes each."
        ) from error
    adapter.batched = num_envs is not None
    return adapter


def _typed(kind: Any, name: str, value: Any) -> Any:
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
