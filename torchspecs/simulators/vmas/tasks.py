"""`vmas/<scenario>`: every scenario that VMAS ships, with discrete actions by default."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from tensordict import TensorDictBase
from torch import Tensor

from torchspecs._extras import require
from torchspecs.simulators.vmas.navigation_shield import navigation_shield
from torchspecs.tasks.task import Task

if TYPE_CHECKING:
    from vmas.simulator.environment import Environment

_MAX_STEPS = 100
_PPO_DEFAULTS = {"frames": 1_000_000, "num_envs": 200, "steps": 50, "minibatch": 1000, "lr": 2e-3}
_NAVIGATION_DEFAULTS = {**_PPO_DEFAULTS, "frames": 200_000, "gamma": 0.95, "lmbda": 0.8}
# The scenario's own test of arrival, at its default agent radius.
_ARRIVAL_DISTANCE = 0.1


def task(name: str) -> Task:
    """The task for one of `task_names.names()`."""
    if name == "navigation":
        return Task(
            partial(_build, name),
            navigation_shield,
            figures=_navigation_figures,
            render_kwargs={},
            tuned={"ppo": _NAVIGATION_DEFAULTS},
            takes_device=True,
        )
    return scenario_task(name)


def scenario_task(scenario: str | type) -> Task:
    """The task for a scenario's name, or for a user's own subclass of `BaseScenario`."""
    build = partial(_build, scenario)
    return Task(build, tuned={"ppo": _PPO_DEFAULTS}, render_kwargs={}, takes_device=True)


def _build(source: str | type, num_envs: int | None, /, **kwargs: object) -> Environment:
    scenario = source if isinstance(source, str) else source()
    options = {"continuous_actions": False, "max_steps": _MAX_STEPS, **kwargs}
    return require("vmas", "vmas").make_env(scenario, num_envs=num_envs or 1, **options)


def _navigation_figures(step: TensorDictBase) -> dict[str, Tensor]:
    """Whether an agent ends its episode at its goal, and the steps it spends in a collision."""
    after = step.get(("next", "agents"))
    arrived = after.get("observation")[..., 4:6].norm(dim=-1) < _ARRIVAL_DISTANCE
    return {
        "at_goal": (arrived & step.get(("next", "done"))).float(),
        "collisions": (after.get(("info", "agent_collisions")).squeeze(-1) != 0).float(),
    }
