"""`gym/<id>`: every env that Gymnasium has registered."""

from functools import partial
from typing import Any

import gymnasium

from torchspecs.envs.gym_batch import GymBatch
from torchspecs.errors import MissingExtraError
from torchspecs.tasks.task import Task

_TRAIN_DEFAULTS: dict[str, dict[str, Any]] = {
    "Taxi": {},
}


def names() -> list[str]:
    """The ids, without the prefix."""
    return list(gymnasium.registry)


def task(name: str) -> Task:
    """The task for one of `names()`."""
    defaults = _TRAIN_DEFAULTS.get(gymnasium.registry[name].name, {})
    return Task(partial(_build, name), train_defaults=defaults)


def _build(name: str, num_envs: int | None, **kwargs: Any) -> GymBatch:
    try:
        envs = [gymnasium.make(name, **kwargs) for _ in range(num_envs or 1)]
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        family = str(gymnasium.registry[name].entry_point).split(".")[2:3]
        extra = {"phys2d": "jax", "tabular": "jax"}.get("".join(family), "".join(family))
        known = extra in ("box2d", "mujoco", "jax")
        advice = f' Install it with: pip install "gymnasium[{extra}]"' if known else ""
        raise MissingExtraError(f"gym/{name} needs another package: {error}.{advice}") from error
    return GymBatch(envs, batched=num_envs is not None)
