"""`gym/<id>`: every env that Gymnasium has registered."""

from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from torchspecs.errors import MissingExtraError, SetupError
from torchspecs.simulators.gym.adapter import GymBatch
from torchspecs.tasks.task import Task

_PPO_DEFAULTS: dict[str, dict[str, object]] = {
    "Taxi": {
        "frames": 300_000,
        "num_envs": 64,
        "steps": 32,
        "minibatch": 1024,
        "lr": 1e-2,
        "anneal": False,
        "gamma": 0.95,
        "lmbda": 0.85,
        "entropy": 0.2,
        "clip": 0.3,
        "hidden": (16,),
    },
}
# Gymnasium's extra for each of its packages of envs.
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "phys2d": "jax", "tabular": "jax"}


def task(name: str) -> Task:
    """The task for one of `task_names.names()`."""
    # The spec, not the name: a worker process has not seen the user's own registrations.
    spec = gymnasium.registry[name]
    return Task(partial(_build, spec), tuned={"ppo": _PPO_DEFAULTS.get(spec.name, {})})


def _build(spec: EnvSpec, num_envs: int | None, **kwargs: Any) -> GymBatch:
    try:
        # As in Gymnasium's own vector envs, its checker watches the first env only.
        unchecked = {"disable_env_checker": True, **kwargs}
        envs = [gymnasium.make(spec, **(unchecked if n else kwargs)) for n in range(num_envs or 1)]
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        advice = "" if "pip install" in str(error) else _how_to_install(spec)
        raise MissingExtraError(f"gym/{spec.id} needs another package: {error}.{advice}") from error
    except gymnasium.error.Error as error:
        raise SetupError(f"Gymnasium cannot build {spec.id}: {error}") from error
    return GymBatch.adapt(envs[0]) if num_envs is None else GymBatch(envs)


def _how_to_install(spec: EnvSpec) -> str:
    package = str(spec.entry_point).removeprefix("gymnasium.envs.").partition(".")[0]
    extra = _EXTRAS.get(package)
    return f' Install it with: pip install "gymnasium[{extra}]"' if extra else ""
