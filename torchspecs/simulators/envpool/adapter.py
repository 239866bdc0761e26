"""An EnvPool pool: one agent per env, players in turns, or players who all act at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium.vector import VectorEnv

from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import SetupError
from torchspecs.simulators.envpool.driver import Driver, MultiplayerDriver, Result
from torchspecs.simulators.envpool.spaces import action_space, observation_space

if TYPE_CHECKING:
    from envpool.python.protocol import EnvPool

_NO_LIMIT = 2**31 - 1


class Pool(Adapter):
    """Several players are the group "player". A step of a turn-based game is one move."""

    takes_copies = False

    def __init__(self, pool: EnvPool, *, batched: bool = True) -> None:
        _refuse_other_kinds(pool)
        config = pool.config
        self.batched = batched
        self._driver = Driver(pool) if config["max_num_players"] == 1 else MultiplayerDriver(pool)
        size = pool.num_envs
        players = self._driver.players
        self.turn_based = players > 1 and "info:current_player" in pool.spec.state_array_spec
        self._name, shape = ("player", (size, players)) if players > 1 else ("", (size,))
        self._group = AgentGroup(
            shape,
            observation_space(pool.observation_space),
            action_space(pool.action_space),
            mask=None,
            independent=self.turn_based,
        )
        super().__init__([], {self._name: self._group})
        if players > 1:
            self.group_map = {self._name: [f"player_{index}" for index in range(players)]}
        if config["max_episode_steps"] < _NO_LIMIT:
            self.max_steps = config["max_episode_steps"]
        self._is_over = np.zeros(size, bool)
        self._next_seed: int | None = None
        self._rows = np.arange(size * players).reshape(size, players)
        # For each env, the rows of those who act next.
        self._acting = self._rows[:, :1].copy() if self.turn_based else self._rows

    @property
    def simulators(self) -> list[EnvPool]:
        return [self._driver.pool]

    def observation_names(self, group: str) -> set[str]:
        # As thousands of categories, the step count would dwarf the other inputs.
        return super().observation_names(group) - {"step_count"}

    def _seed(self, seed: int) -> None:
        self._next_seed = seed

    def _probe(self) -> None:
        self._start(np.arange(self.num_envs, dtype=np.int32))

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        if options:
            raise SetupError(
                f"reset() got the options {options!r:.60}, and EnvPool takes none. Give settings to"
                " ts.make or envpool.make."
            )
        # A seed makes a new pool, so it waits until no episode would be cut short.
        if self._next_seed is not None and self.unstarted.union(envs).issuperset(self.root.rows):
            self._driver.seed(self._next_seed)
            self._next_seed = None
        self._start(np.array(sorted(envs), np.int32))

    def _start(self, envs: np.ndarray) -> None:
        self._is_over[envs] = False
        self._show(envs, self._driver.reset(envs))

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        # A finished env stays as it ended. EnvPool would drop its action, and reset it.
        ids = np.array(sorted(envs), np.int32)
        ids = ids[~self._is_over[ids]]
        if not len(ids):
            return
        group = self._group
        chosen = group.actions.batch(actions[self._name])[self._acting[ids].ravel()]
        result = self._driver.step(ids, chosen)
        rows = self._rows[ids].ravel().tolist()
        flags = (result.terminated, result.truncated)
        self._is_over[ids] = result.terminated | result.truncated
        if self.infos:
            self.infos.ended_in_batch(ids.tolist(), self._is_over[ids], result.info)
        self.root.finish(ids.tolist(), *flags)
        group.pay(rows, result.rewards)
        if self.turn_based:
            group.finish(rows, *(flag.repeat(group.size) for flag in flags))
        self._show(ids, result)

    def _show(self, envs: np.ndarray, result: Result) -> None:
        """Store what the players of these envs see, who acts, and what they may do."""
        group = self._group
        rows = self._rows[envs].ravel().tolist()
        group.write(rows, group.observations.read_batch(result.observations, len(rows)))
        if self.turn_based:
            self._acting[envs, 0] = movers = self._rows[envs, result.info["current_player"]]
            group.arrays["active"][rows] = False
            group.arrays["active"][movers] = ~group.arrays["terminated"][movers, 0]
            group.allow_all(envs.tolist())
        source = group.native.source_of(0) if group.native else None
        # What is read from the pool itself, as by a function, is for all of its envs.
        acting = self._acting if source and not source.place.is_entry else self._acting[envs]
        group.read_masks(acting.ravel().tolist(), result.observations, result.info, self.simulator)

    def render(self) -> object:
        return None if self.render_problem() else self.frames([0])[0]

    def render_problem(self) -> str | None:
        return self.cannot_render(self.simulator)

    def frames(self, envs: Sequence[int]) -> list[np.ndarray]:
        try:
            return list(self.simulator.render(list(envs)))
        except RuntimeError as error:
            raise SetupError(
                f"EnvPool cannot draw this env: {error}. Leave the picture out."
            ) from error


def _refuse_other_kinds(pool: EnvPool) -> None:
    if getattr(pool, "unwrapped", pool) is not pool:
        raise SetupError(
            f"the pool is inside a {type(pool).__name__}, which cannot follow a reset of only some"
            " envs. Pass the pool itself, ts.with_mask(env.unwrapped), and add TorchRL's transforms"
            " to the result."
        )
    if not isinstance(pool, VectorEnv):
        raise SetupError(
            f"got a {type(pool).__name__}; expected a pool with Gymnasium's interface. Make it with"
            ' envpool.make(id, env_type="gymnasium", num_envs=n).'
        )
    config = pool.config  # type: ignore[attr-defined]
    if config["batch_size"] not in (0, config["num_envs"]):
        raise SetupError(
            f"the pool is asynchronous: it steps {config['batch_size']} of its {config['num_envs']}"
            " envs at a time, and a TorchRL env steps all. Leave out batch_size:"
            f' envpool.make(id, env_type="gymnasium", num_envs={config["num_envs"]}).'
        )
