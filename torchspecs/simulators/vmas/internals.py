"""Uses of VMAS's internals, and of those of its `navigation` scenario."""

from __future__ import annotations

import copy
import inspect
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from vmas.simulator.core import Agent
    from vmas.simulator.environment import Environment
    from vmas.simulator.scenario import BaseScenario


class RandomStream:
    """A random stream for one simulator, where VMAS shares one among all those of a process."""

    def __init__(self, simulator: Environment) -> None:
        self._simulator = simulator
        self._state = list(simulator.vmas_random_state)
        # The shared stream follows the last seed that any simulator was given. This one's own seed
        # is not kept, but its first state was drawn from it.
        if not self._follows_own_seed():
            evidence = torch.cat([_world_state(simulator).view(torch.uint8), self._state[0]])
            with self:
                simulator.seed(zlib.crc32(evidence.numpy().tobytes()))

    def _follows_own_seed(self) -> bool:
        """Whether the shared stream's seed gives the state that the simulator is in."""
        generator = torch.Generator()
        generator.set_state(self._state[0])
        kept = list(self._state)
        try:
            with self:
                twin = copy.deepcopy(self._simulator)
                twin.reset(seed=generator.initial_seed() % 2**32, return_observations=False)
        except Exception:  # A user's scenario may hold anything.
            return False
        finally:
            self._state = kept
        return _world_state(twin).equal(_world_state(self._simulator))

    def __enter__(self) -> None:
        shared = self._simulator.vmas_random_state
        self._state, shared[:] = list(shared), self._state

    def __exit__(self, *error: object) -> None:
        self.__enter__()  # Swaps them back.


def _world_state(simulator: Environment) -> Tensor:
    states = (entity.state for entity in simulator.world.entities)
    parts = [part for state in states for part in (state.pos, state.vel, state.rot)]
    return torch.cat(parts, -1).detach().flatten().cpu()


def is_scenario_class(value: object) -> bool:
    """Whether this is a subclass of `BaseScenario`, asked without importing VMAS."""
    bases = value.__mro__ if isinstance(value, type) else ()
    return any(base.__module__ == "vmas.simulator.scenario" for base in bases)


def is_navigation(simulator: Environment) -> bool:
    """Whether this is a VMAS env that resets as `navigation` does."""
    # VMAS loads scenarios by file, as modules with no name, so the file is all there is to go by.
    file = Path(inspect.getfile(type(simulator.scenario).reset_world_at))
    return file.parts[-3:] == ("vmas", "scenarios", "navigation.py")


def reset_navigation(
    simulator: Environment, agents: Sequence[Agent], envs: Tensor, places: Tensor
) -> None:
    """Start `envs` afresh at `places`: `[len(envs), n_agents, start or goal, x or y]`."""
    at = (envs,)
    simulator.world.reset(None if len(envs) == simulator.num_envs else envs)
    simulator.steps[envs] = 0
    for agent, own in zip(agents, places.unbind(1), strict=True):
        start, goal = own.unbind(1)
        agent.set_pos(agent.state.pos.index_put(at, start), batch_index=None)
        agent.goal.set_pos(agent.goal.state.pos.index_put(at, goal), batch_index=None)
        # The reward is the fall in this value, so a stale one would pay for the jump.
        shaping = (start - goal).norm(dim=-1) * simulator.scenario.pos_shaping_factor
        agent.pos_shaping = agent.pos_shaping.index_put(at, shaping)


@contextmanager
def held_still(scenario: BaseScenario, rows: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, each named agent has no force and no voice in its flagged envs.

    Action 0 would not do: among an even number of choices, none stands for no force.
    """

    def process(agent: Agent) -> None:
        for name in ("u", "c") if agent.name in rows else ():
            value = getattr(agent.action, name)
            if value is not None:
                setattr(agent.action, name, value.masked_fill(rows[agent.name].unsqueeze(-1), 0))
        type(scenario).env_process_action(scenario, agent)

    scenario.env_process_action = process
    try:
        yield
    finally:
        del scenario.env_process_action


@contextmanager
def resets_skipped(simulator: Environment) -> Iterator[None]:
    """Within the block, resetting the simulator does nothing."""
    simulator.reset = simulator.reset_at = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del simulator.reset, simulator.reset_at
