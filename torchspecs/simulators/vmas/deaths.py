"""The agents that a VMAS scenario marks as dead, with a method `marked_dead(agent)`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchspecs.errors import SpecError
from torchspecs.masks.discovery.places import required_parameters

if TYPE_CHECKING:
    from vmas.simulator.core import Agent
    from vmas.simulator.environment import Environment
    from vmas.simulator.scenario import BaseScenario


def marks_deaths(scenario: BaseScenario) -> bool:
    """Whether the scenario has the method."""
    method = getattr(scenario, "marked_dead", None)
    if method is None:
        return False
    if not callable(method) or len(required_parameters(method)) != 1:
        raise SpecError(
            f"{type(scenario).__name__}.marked_dead is {method!r:.60}; expected a method of one"
            " agent. Define `def marked_dead(self, agent)`, which returns one bool per env. If it"
            " is not meant to mark agents as dead, rename it."
        )
    return True


def dead_agents(simulator: Environment) -> dict[str, Tensor]:
    """Each agent's `[num_envs]` flags."""
    return {agent.name: _flags(simulator, agent) for agent in simulator.agents}


def _flags(simulator: Environment, agent: Agent) -> Tensor:
    value = simulator.scenario.marked_dead(agent)
    count = simulator.num_envs
    try:
        flags = torch.as_tensor(value, device=simulator.device)
    except (TypeError, ValueError, RuntimeError):
        found = f"{value!r:.60}"
    else:
        found = f"{flags.dtype} of shape {list(flags.shape)}"
        # A lone tensor is more likely a stray `.any()` than an answer for every env.
        fits = isinstance(value, bool) or flags.shape in ((count,), (count, 1))
        if fits and (flags.dtype == torch.bool or ((flags == 0) | (flags == 1)).all()):
            return flags.reshape(-1).expand(count) != 0
    raise SpecError(
        f"marked_dead({agent.name}) returned {found}; expected one bool per env, in the shape"
        f" [{count}]. Return a comparison, such as `agent.health <= 0`."
    )
