"""Uses of VMAS's internals, and of those of its `navigation` scenario."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor


class RandomStream:
    """A random stream for one simulator, where VMAS shares one among all those of a process."""

    def __init__(self, simulator: Any) -> None:
        self._simulator, self._state = simulator, list(simulator.vmas_random_state)

    def __enter__(self) -> None:
        shared = self._simulator.vmas_random_state
        self._state, shared[:] = list(shared), self._state

    def __exit__(self, *error: object) -> None:
        self.__enter__()  # Swaps them back.


def is_navigation(simulator: Any) -> bool:
    """Whether this is a VMAS env that resets as `navigation` does."""
    # VMAS loads scenarios by file, as modules with no name, so the file is all there is to go by.
    file = Path(inspect.getfile(type(simulator.scenario).reset_world_at))
    return file.parts[-3:] == ("vmas", "scenarios", "navigation.py")


def reset_navigation(simulator: Any, agents: Sequence[Any], envs: Tensor, places: Tensor) -> None:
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
def resets_skipped(simulator: Any) -> Iterator[None]:
    """Within the block, resetting the simulator does nothing."""
    simulator.reset = simulator.reset_at = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del simulator.reset, simulator.reset_at
