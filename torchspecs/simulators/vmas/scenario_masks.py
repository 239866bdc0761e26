"""A VMAS scenario's members, in the form that the search for a mask reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from torchspecs.masks.discovery.places import required_parameters

if TYPE_CHECKING:
    from vmas.simulator.core import Agent
    from vmas.simulator.scenario import BaseScenario

_AGENT_PARAMETERS = {"agent", "a", "ag", "entity", "player", "robot"}


class ScenarioView:
    """A scenario whose methods of one agent, and lists by agent, give a dict by agent."""

    # How a user's `mask` function, which gets the simulator, comes to these members.
    reached_by = "env.scenario"

    def __init__(self, scenario: BaseScenario, agents: Sequence[Agent]) -> None:
        self._scenario = scenario
        self._agents = list(agents)

    def __dir__(self) -> list[str]:
        return dir(self._scenario)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or "_scenario" not in vars(self):  # While it is unpickled.
            raise AttributeError(name)
        value = getattr(self._scenario, name)
        if not callable(value):
            return self._by_agent(value)
        needed = required_parameters(value)
        if len(needed) == 1 and needed[0] in _AGENT_PARAMETERS:
            return lambda: {agent.name: value(agent) for agent in self._agents}
        return value if needed else partial(self._called, value)

    def _called(self, method: Callable[[], object]) -> object:
        return self._by_agent(method())

    def _by_agent(self, value: object) -> object:
        if not isinstance(value, list | tuple) or len(value) != len(self._agents):
            return value
        are_batches = all(getattr(one, "ndim", 0) > 1 for one in value)
        return (
            {a.name: one for a, one in zip(self._agents, value, strict=True)}
            if are_batches
            else value
        )
