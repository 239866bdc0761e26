"""Starts and goals for VMAS navigation, set for all envs at once."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchspecs.envs.mission_backend import Lot, describe_mission, read_field
from torchspecs.errors import SetupError

_FORM = '{"start": [x, y], "goal": [x, y]}'


def is_navigation(simulator: Any) -> bool:
    """Whether this is a VMAS env that resets as `navigation` does."""
    # VMAS loads scenarios by file, as modules with no name, so the file is all there is to go by.
    reset = getattr(type(getattr(simulator, "scenario", None)), "reset_world_at", None)
    file = Path(inspect.getfile(reset)) if reset else Path()
    return file.parts[-3:] == ("vmas", "scenarios", "navigation.py")


class NavigationBackend:
    """Resets the chosen envs itself: VMAS would draw places, env by env, only to be overruled."""

    def __init__(self, simulator: Any, agents: Sequence[str]) -> None:
        self._simulator = simulator
        by_name = {agent.name: agent for agent in simulator.agents}
        self._agents = [by_name[name] for name in agents]
        walls = (simulator.world.x_semidim or math.inf, simulator.world.y_semidim or math.inf)
        self.load = partial(_places, walls)

    @contextmanager
    def applying(self, lots: Sequence[Lot], kwargs: dict[str, Any]) -> Iterator[None]:
        if kwargs.get("options"):
            raise SetupError(
                f"VMAS would ignore the reset options {list(kwargs['options'])}; expected only"
                ' "missions" and "scenario".'
            )
        simulator = self._simulator
        if lots:
            envs = np.concatenate([lot.envs for lot in lots])
            places = np.concatenate([lot.loaded[lot.choices] for lot in lots])
            self._reset(*(torch.from_numpy(a).to(simulator.device) for a in (envs, places)))
        # The adapter's own reset is left with nothing to do but observe.
        simulator.reset = simulator.reset_at = _already_done
        try:
            yield
        finally:
            del simulator.reset, simulator.reset_at

    def _reset(self, envs: torch.Tensor, places: torch.Tensor) -> None:
        """Start `envs` afresh at `places`: `[len(envs), n_agents, start or goal, x or y]`."""
        simulator, at = self._simulator, (envs,)
        simulator.world.reset(None if len(envs) == simulator.num_envs else envs)
        simulator.steps[envs] = 0
        for agent, own in zip(self._agents, places.unbind(1), strict=True):
            start, goal = own.unbind(1)
            agent.set_pos(agent.state.pos.index_put(at, start), batch_index=None)
            agent.goal.set_pos(agent.goal.state.pos.index_put(at, goal), batch_index=None)
            # The reward is the fall in this value, so a stale one would pay for the jump.
            shaping = (start - goal).norm(dim=-1) * simulator.scenario.pos_shaping_factor
            agent.pos_shaping = agent.pos_shaping.index_put(at, shaping)


def _already_done(*args: Any, **kwargs: Any) -> None:
    pass


def _places(walls: tuple[float, float], scenario: Any) -> np.ndarray:
    """`[n_missions, start or goal, x or y]`."""
    if scenario.world is not None:
        raise SetupError(
            f"scenario {scenario.name!r} has the world {scenario.world!r:.60}, and VMAS navigation"
            " has only its own. Leave `world` out."
        )
    points = [
        [_point(scenario, name, field, walls) for field in ("start", "goal")]
        for name in scenario.missions
    ]
    return np.array(points, np.float32)


def _point(scenario: Any, name: str, field: str, walls: tuple[float, float]) -> tuple[float, float]:
    value = read_field(scenario, name, field, _FORM)
    x = y = math.nan
    if not isinstance(value, str | dict | set):
        with suppress(TypeError, ValueError, OverflowError):
            x, y = (math.nan if isinstance(part, bool) else float(part) for part in value)
    if not (abs(x) < 1e30 and abs(y) < 1e30):
        raise SetupError(
            f"the {field} of {describe_mission(scenario, name)} is {value!r:.60}; expected two"
            " finite numbers, as in [0.5, -0.25]."
        )
    if abs(x) > walls[0] or abs(y) > walls[1]:
        raise SetupError(
            f"the {field} of {describe_mission(scenario, name)} is {[x, y]}, beyond the walls at"
            f" ±{walls[0]:g} and ±{walls[1]:g}. Move it, or pass enforce_bounds=False."
        )
    return x, y
