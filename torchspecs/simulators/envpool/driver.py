"""Resets and steps any of a pool's envs, and gives the results in the order of the envs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchspecs.errors import SetupError, SimulatorError
from torchspecs.simulators.envpool.internals import (
    rebuilt,
    receive,
    records_for_pictures_in_vain,
    reset_without_waiting,
)

if TYPE_CHECKING:
    from envpool.python.protocol import EnvPool


class Result(NamedTuple):
    """Each array has one row per env, or one per player of each env. A reset has no rewards."""

    observations: Any
    info: dict[str, Any]
    rewards: Any = None
    terminated: Any = None
    truncated: Any = None


class Driver:
    """Drives a pool with one player per env, which answers for just the envs that have moved.

    Attributes:
        pool: A seed replaces it, since EnvPool takes seeds only when a pool is made.
        players: How many each env has.
    """

    players = 1

    def __init__(self, pool: EnvPool) -> None:
        self.pool = pool
        self.num_envs = pool.num_envs
        *_, action = pool.spec.action_array_spec.values()
        self._action_shape = [size for size in action.shape if size != -1]

    def seed(self, seed: int) -> None:
        """Start again with new envs, which need a reset."""
        # Not EnvPool's seed + index: runs with neighbouring seeds would share most of their envs.
        seeds = (np.random.SeedSequence(seed).generate_state(self.pool.num_envs) // 2).tolist()
        self.pool = rebuilt(self.pool, seed=seeds[0], env_seed=seeds)

    def reset(self, envs: np.ndarray) -> Result:
        """Start an episode in these envs, which are in rising order."""
        if not records_for_pictures_in_vain(self.pool):
            return Result(*self.pool.reset(envs))
        reset_without_waiting(self.pool, envs)
        return Result(*receive(self.pool, reset=True))

    def step(self, envs: np.ndarray, actions: np.ndarray) -> Result:
        """Step these envs, none of which has finished: EnvPool would reset it instead."""
        if records_for_pictures_in_vain(self.pool):  # That takes longer than the step.
            self.pool.send(self._shaped(actions), envs)
            observations, *outcome, info = receive(self.pool)
        else:
            observations, *outcome, info = self.pool.step(self._shaped(actions), envs)
        return Result(observations, info, *outcome)

    def _shaped(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(-1, *self._action_shape)

    def __getstate__(self) -> None:
        raise SetupError(
            "an EnvPool env cannot be copied or pickled, since its state is in C++. Build one in"
            ' each process: ts.make("envpool/<id>"), or ts.register a function that makes the pool.'
        )


class MultiplayerDriver(Driver):
    """Drives a pool with several players per env, which answers only once a whole batch is ready.

    It would wait for ever if only some envs moved. So a pool with spare envs takes its place, and
    resets of those fill each batch. The answers come in the order in which the threads finish.
    """

    def __init__(self, pool: EnvPool) -> None:
        super().__init__(pool)
        size = self.num_envs
        seeds = list(pool.config["env_seed"])
        self._spares = np.arange(size, 2 * size - 1, dtype=np.int32)
        self.pool = rebuilt(
            pool, num_envs=2 * size - 1, batch_size=size, env_seed=seeds + seeds[1:]
        )
        _, info = self.pool.reset(np.arange(size, dtype=np.int32))
        self.players = len(info["players"]["env_id"]) // size

    def reset(self, envs: np.ndarray) -> Result:
        spares = self._spares[len(envs) - 1 :]
        return self._sorted(envs, Result(*self.pool.reset(np.concatenate([envs, spares]))))

    def step(self, envs: np.ndarray, actions: np.ndarray) -> Result:
        self.pool.send(self._shaped(actions), envs)
        spares = self._spares[len(envs) - 1 :]
        if len(spares):
            reset_without_waiting(self.pool, spares)
        observations, *outcome, info = self.pool.recv()
        return self._sorted(envs, Result(observations, info, *outcome))

    def _sorted(self, envs: np.ndarray, result: Result) -> Result:
        """The rows of `envs`, which sort before the spares."""
        of_envs = result.info["env_id"]
        of_players = result.info["players"]["env_id"]
        if len(of_players) != len(of_envs) * self.players:
            raise SimulatorError(
                f"{len(of_envs)} envs of the pool have {len(of_players)} players; expected"
                f" {self.players} in each, as at the start. Set the env up so that none leaves."
            )
        orders = {
            len(ids): np.argsort(ids, kind="stable")[: len(envs) * len(ids) // len(of_envs)]
            for ids in (of_envs, of_players)
        }

        def in_order(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: in_order(item) for name, item in value.items()}
            return None if value is None else value[orders[len(value)]]

        return Result(*map(in_order, result))
