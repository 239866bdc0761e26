"""`vmas/<scenario>`: every scenario that VMAS ships, with discrete actions by default."""

from functools import partial
from typing import Any

from torchspecs._extras import require
from torchspecs.tasks.navigation_shield import navigation_shield
from torchspecs.tasks.task import Task

_MAX_STEPS = 100
_TRAIN_DEFAULTS: dict[str, Any] = {}


def names() -> list[str]:
    """The scenarios, without the prefix."""
    vmas = require("vmas", "vmas")
    return list(dict.fromkeys(vmas.scenarios + vmas.mpe_scenarios + vmas.debug_scenarios))


def task(name: str) -> Task:
    """The task for one of `names()`."""
    if name == "navigation":
        return Task(partial(_build, name), navigation_shield, _TRAIN_DEFAULTS)
    return Task(partial(_build, name), train_defaults=_TRAIN_DEFAULTS)


def _build(name: str, num_envs: int | None, **kwargs: Any) -> Any:
    options = {"continuous_actions": False, "max_steps": _MAX_STEPS, **kwargs}
    return require("vmas", "vmas").make_env(name, num_envs=num_envs or 1, **options)
