"""Starts and goals for VMAS navigation, set for all envs at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchspecs.envs.mission_backend import EpisodeStart, describe_mission, read_field
from torchspecs.errors import SetupError
from torchspecs.simulators.vmas.internals import reset_navigation, resets_skipped

if TYPE_CHECKING:
    from vmas.simulator.environment import Environment

    from torchspecs.missions.scenarios import Scenario

_FORM = '{"start": [x, y], "goal": [x, y]}'


class NavigationBackend:
    """Resets the chosen envs itself: VMAS would draw places, env by env, only to be overruled."""

    def __init__(self, simulator: Environment, agents: Sequence[str]) -> None:
        self._simulator = simulator
        by_name = {agent.name: agent for agent in simulator.agents}
        self._agents = [by_name[name] for name in agents]
        walls = (simulator.world.x_semidim or math.inf, simulator.world.y_semidim or math.inf)
        self.load = partial(_places, walls)

    @contextmanager
    def applying(self, starts: Sequence[EpisodeStart], kwargs: dict[str, Any]) -> Iterator[None]:
        if kwargs.get("options"):
            raise SetupError(
                f"VMAS would ignore the reset options {list(kwargs['options'])}; expected only"
                ' "missions" and "scenario".'
            )
        simulator = self._simulator
        if starts:
            envs = np.concatenate([start.envs for start in starts])
            places = np.concatenate([start.loaded[start.choices] for start in starts])
            tensors = (torch.from_numpy(array).to(simulator.device) for array in (envs, places))
            reset_navigation(simulator, self._agents, *tensors)
        with resets_skipped(simulator):  # The env's own reset has nothing left to do but observe.
            yield


def _places(walls: tuple[float, float], scenario: Scenario) -> np.ndarray:
    """`[n_missions, start or goal, x or y]`."""
    if scenario.world is not None:
        raise SetupError(
            f"scenario {scenario.name!r} has the world {scenario.world!r:.60}, and VMAS navigation"
            " has only its own. Leave `world` out."
        )
    fields = ("start", "goal")
    names = scenario.missions
    points = [[_point(scenario, name, field, walls) for field in fields] for name in names]
    return np.array(points, np.float32)


def _point(
    scenario: Scenario, name: str, field: str, walls: tuple[float, float]
) -> tuple[float, float]:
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
