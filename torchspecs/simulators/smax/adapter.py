"""A batch of SMAX battles against a scripted enemy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torchrl.data import Categorical, Composite, Unbounded

from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.codecs import as_array
from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import SpecError
from torchspecs.simulators.smax.battles import battles_of
from torchspecs.spec.batch import Key

if TYPE_CHECKING:
    from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX


class Smax(Adapter):
    """The allies are the group "agents".

    A dead ally is inactive, but its episode lasts as long as the battle: it shares the team's later
    rewards, so that a sacrifice can pay.
    """

    takes_copies = False
    pays_the_dead = True
    mask_source = "get_avail_actions(state)"

    def __init__(self, simulator: EnemySMAX, num_envs: int | None = None) -> None:
        if simulator.action_type != "discrete":
            raise SpecError(
                f"SMAX's action_type is {simulator.action_type!r}, which its masks do not describe."
                ' Use "discrete".'
            )
        self.batched = num_envs is not None
        size = num_envs or 1
        self.group_map = {"agents": list(simulator.agents)}
        self.max_steps = simulator.max_steps + 1  # SMAX looks at the clock before it advances it.
        self._battles = battles_of(simulator)
        self._batch = batch = self._battles.blank(size)
        batch.key[:] = np.random.SeedSequence().generate_state(2 * size).reshape(size, 2)
        _, allies, choices = batch.mask.shape
        seen = Composite(
            observation=Unbounded(batch.observation.shape[2:], dtype=torch.float32),
            info=Composite(won=Categorical(2, dtype=torch.bool)),
        )
        self._allies = AgentGroup(
            (size, allies), seen, spaces.Discrete(choices), mask=True, independent=True
        )
        super().__init__([], {"agents": self._allies})
        self.root.arrays["state"] = batch.world_state.astype(np.float32)
        state = Unbounded(batch.world_state.shape[1:], dtype=torch.float32)
        self.root_spec = Composite(state=state)

    @property
    def simulators(self) -> list[EnemySMAX]:
        return [self._battles.simulator]

    def _chosen(self, envs: list[int]) -> np.ndarray:
        chosen = np.zeros(self.num_envs, bool)
        chosen[envs] = True
        return chosen

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        keys = np.array(self._batch.key)
        for env, seed in zip(envs, seeds, strict=True):
            if seed is not None:
                keys[env] = np.random.SeedSequence(seed).generate_state(2)
        self._batch = self._battles.reset(self._batch._replace(key=keys), self._chosen(envs))
        self._show(self._chosen(envs))

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        # A battle that is over would pay its bonus again.
        chosen = self._chosen(envs) & ~np.asarray(self._batch.done)
        moves = as_array(actions["agents"]["action"]).reshape(self._allies.shape).astype(np.int32)
        self._batch = self._battles.step(self._batch, chosen, moves)
        self._show(chosen)

    def _show(self, chosen: np.ndarray) -> None:
        """Write the chosen battles into the tables."""
        batch = self._batch
        allies = self._allies
        alive, enemies = np.split(np.asarray(batch.alive), [allies.size], axis=1)
        stands = alive.any(1, keepdims=True)
        enemy_stands = enemies.any(1, keepdims=True)
        done = np.asarray(batch.done)[:, None]
        cut = done & stands & enemy_stands
        by_env = {"state": batch.world_state, "terminated": done & ~cut, "truncated": cut}
        for key, new in by_env.items():
            self.root.arrays[key][chosen] = np.asarray(new)[chosen]
        by_ally: dict[Key, ArrayLike] = {
            "observation": batch.observation,
            "action_mask": batch.mask,
            "active": alive,
            "reward": batch.reward,
            ("info", "won"): (stands & ~enemy_stands).repeat(allies.size, 1),
            "terminated": (done & ~cut).repeat(allies.size, 1),
            "truncated": cut.repeat(allies.size, 1),
        }
        rows = chosen.repeat(allies.size)
        for name, new in by_ally.items():
            array = allies.arrays[name]
            array[rows] = np.asarray(new).reshape(array.shape)[rows]

    def render_problem(self) -> str:
        return "SMAX draws only whole recorded battles, and no frames. Leave the picture out."
