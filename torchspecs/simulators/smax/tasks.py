"""`smax/<map>`: JaxMARL's SMAX against its scripted enemy, set up as in its baselines."""

import inspect
import pickle
from functools import lru_cache, partial
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from torchspecs._extras import require
from torchspecs.envs.adapter import Adapter
from torchspecs.errors import SetupError, TorchSpecsError, unknown_name
from torchspecs.simulators.smax.internals import import_smax
from torchspecs.tasks.task import Task

_BASELINES = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
_ATTACK_MODES = ("closest", "random")
_SET_BY_THE_MAP = {"scenario", "num_allies", "num_enemies"}
_SET_BY_THE_MAP |= {"smacv2_position_generation", "smacv2_unit_type_generation"}
_PPO_DEFAULTS = {
    "frames": 1_300_000,
    "num_envs": 64,
    "steps": 64,
    "minibatch": 512,
    "lr": 2e-3,
    "hidden": (128, 128),
}
_Q_DEFAULTS = {
    "frames": 1_200_000,
    "num_envs": 128,
    "minibatch": 256,
    "epochs": 1,
    "lr": 7e-4,
    "epsilon": (1.0, 0.03, 0.1),
    "buffer_size": 250_000,
    "tau": 0.02,
    "hidden": (128, 128),
}
_TUNED = {"ppo": _PPO_DEFAULTS, "qmix": _Q_DEFAULTS}


def task(name: str) -> Task:
    """The task for one of `task_names.names()`."""
    build = partial(_build, name, tuple(vars(import_smax().map_name_to_scenario(name)).items()))
    return Task(build, tuned=_TUNED, figures=_figures, render_kwargs={})


def _build(name: str, scenario: object, num_envs: int | None, **kwargs: object) -> Adapter:
    smax = import_smax()
    from torchspecs.simulators.smax.adapter import Smax  # It imports JAX.

    known = {*inspect.signature(smax.SMAX).parameters, "attack_mode", "enemy_shoots"}
    if fixed := kwargs.keys() & _SET_BY_THE_MAP:
        raise SetupError(
            f"the map {name!r} sets {min(fixed)}. For a map of your own, call JaxMARL's"
            ' register_scenario("mine", scenario), and use the task "smax/mine".'
        )
    if unknown := kwargs.keys() - known:
        raise SetupError(
            unknown_name("argument of SMAX", min(unknown), sorted(known - _SET_BY_THE_MAP))
        )
    options = {**_BASELINES, **kwargs}
    if options["attack_mode"] not in _ATTACK_MODES:  # JaxMARL would read it as "closest".
        raise SetupError(unknown_name("attack_mode", options["attack_mode"], _ATTACK_MODES))
    try:
        return Smax(_simulator(pickle.dumps((scenario, sorted(options.items())))), num_envs)
    except TorchSpecsError:
        raise
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise SetupError(
            f"JaxMARL could not build {name!r} from {kwargs!r:.200}: {error}. Correct these"
            " arguments; see its HeuristicEnemySMAX and SMAX."
        ) from error


@lru_cache(maxsize=8)
def _simulator(settings: bytes) -> Any:
    """Equal settings share one simulator, and so what JAX has compiled for it."""
    smax = import_smax()
    array = require("jax.numpy", "smax").asarray
    scenario, given = pickle.loads(settings)
    options = {key: array(value, float) if _is_table(value) else value for key, value in given}
    return smax.HeuristicEnemySMAX(scenario=smax.smax_env.Scenario(**dict(scenario)), **options)


def _is_table(value: object) -> bool:
    """Whether this is one number per type of unit, as a run folder stores it."""
    return isinstance(value, list | tuple) and not any(isinstance(one, str) for one in value)


def _figures(step: TensorDictBase) -> dict[str, Tensor]:
    return {"win_rate": step.get(("next", "agents", "info", "won")).float()}
