"""The rule of `vmas/navigation`: no action that would end in a collision or outside the arena."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.masks.rules import Joint, Rules

if TYPE_CHECKING:
    from vmas.simulator.scenario import BaseScenario

# Where an agent comes to rest if it brakes after this step: seconds of velocity and of force.
_COASTING = 0.3
_PUSH = 0.04
# Room kept around an agent, since a neighbour's nearest point may lie between two lidar rays.
_MARGIN = 0.03


class NavigationShield:
    """Allows the moves whose stopping point is clear of every lidar hit and inside the arena.

    Where none is, it allows the move with the most room. It reads the observation alone.
    """

    def __init__(self, scenario: BaseScenario, shape: tuple[int, ...] = (9,)) -> None:
        self._shape = shape
        self._rays = scenario.n_lidar_rays if scenario.collisions else 0
        self._range = float(scenario.lidar_range)
        self._keep_clear = float(scenario.agent_radius) + _MARGIN
        # On the simulator's device, so that a step copies nothing there.
        device = scenario.world.device
        arena = [scenario.world_spawning_x, scenario.world_spawning_y]
        self._arena = torch.tensor(arena, dtype=torch.float32, device=device)
        # Action 3 * ix + iy; 0, 1 and 2 on an axis mean no force, minus and plus.
        axis = torch.tensor([0.0, -1.0, 1.0], device=device)
        self._pushes = _PUSH * torch.cartesian_prod(axis, axis)
        angles = torch.arange(self._rays) * (2 * math.pi / max(self._rays, 1))
        self._directions = torch.stack([angles.cos(), angles.sin()], dim=-1).to(device)

    def __call__(self, td: TensorDictBase) -> Tensor:
        observation = td.get(("agents", "observation"))
        # With the agents along the last axis, every operation runs over long rows.
        features = observation.reshape(-1, observation.shape[-1]).T.contiguous().unsqueeze(1)
        position = features[0:2]
        velocity = features[2:4]
        stop = _COASTING * velocity + self._pushes.to(observation).T.unsqueeze(-1)
        room = (self._arena.to(observation).reshape(2, 1, 1) - (position + stop).abs()).amin(0)
        if self._rays:
            room = torch.minimum(room, self._room_from_others(features[-self._rays :], stop))
        allowed = room >= room.amax(0).clamp(max=0)
        return allowed.T.contiguous().reshape(*observation.shape[:-1], *self._shape)

    def _room_from_others(self, readings: Tensor, stop: Tensor) -> Tensor:
        """`[moves, agents]`, from `[rays, 1, agents]` readings and `[2, moves, agents]` stops."""
        gap = torch.where(readings > 1e-6, self._range - readings - self._keep_clear, math.inf)
        advance = self._directions.to(stop) @ stop.flatten(1)
        # Half of the gap only: the agent on its other side may use the rest.
        return (gap / 2 - advance.reshape(self._rays, len(self._pushes), -1)).amin(0)


def navigation_shield(env: EnvBase) -> Rules:
    """The shield for a navigation env; none for continuous actions, which it cannot list."""
    simulator = env.simulator
    if simulator.continuous_actions:
        return None
    if simulator.multidiscrete_actions:
        return Joint(NavigationShield(simulator.scenario, (3, 3)))
    return NavigationShield(simulator.scenario)
