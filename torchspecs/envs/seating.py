"""The seats of an env's games, which may be in the workers of a `SerialEnv` or `ParallelEnv`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torchrl.envs import EnvBase

from torchspecs.envs.games import Games
from torchspecs.envs.registry import simulation_of
from torchspecs.spec.groups import groups_of


class Seating(NamedTuple):
    """What `Simulation` says of the same names. With no `games`, there is no seat to hand out."""

    games: Games | None
    group_map: Mapping[str, list[Any]]
    is_contest: bool


def seating_of(env: EnvBase) -> Seating:
    """That of the simulators under `env`, its transforms and its batches."""
    simulation = simulation_of(env)
    if simulation.workers is None:
        own = simulation.games()
        # Rivals who share a network would always score the same against themselves.
        are_rivals = own is not None and own.is_cooperative is False and len(groups_of(env)) == 1
        return Seating(own, simulation.group_map or {}, simulation.is_contest or are_rivals)
    if not _has_seats(env):
        return Seating(None, {}, False)
    if workers := simulation.workers.started():
        seatings = [seating_of(worker) for worker in workers]
        each = [seating.games for seating in seatings if seating.games]
        games = WorkerGames(each, workers[0].batch_size.numel()) if each else None
        return seatings[0]._replace(games=games)
    with simulation.workers.sample() as worker:
        seating = seating_of(worker)
    return seating._replace(games=RemoteGames(seating.games) if seating.games else None)


def _has_seats(env: EnvBase) -> bool:
    """From the specs alone, so that no other kind of env is built once more to be asked."""
    keys = env.observation_spec.keys(True, True)
    return all(group.agent_shape and group.active_key in keys for group in groups_of(env).values())


class RemoteGames(Games):
    """Games like `sample`, in other processes."""

    def __init__(self, sample: Games) -> None:
        self.is_cooperative = sample.is_cooperative

    def search_problem(self) -> str | None:
        return "it is in the processes of a ParallelEnv; pass a SerialEnv, or the game's factory"


class WorkerGames(Games):
    """The games of a `SerialEnv`, whose workers each hold `size` of them."""

    def __init__(self, workers: Sequence[Games], size: int) -> None:
        self._workers = workers
        self._size = size
        self._first = workers[0]
        self.shows_moves = self._first.shows_moves
        self.is_cooperative = self._first.is_cooperative

    def _holder(self, env: int) -> tuple[Games, int]:
        return self._workers[env // self._size], env % self._size

    def observation(self, env: int, agent: Hashable) -> Any:
        games, index = self._holder(env)
        return games.observation(index, agent)

    def search_problem(self) -> str | None:
        return next(filter(None, (games.search_problem() for games in self._workers)), None)

    def position(self, env: int) -> Any:
        games, index = self._holder(env)
        return games.position(index)

    def identity(self, position: Any) -> Hashable | None:
        return self._first.identity(position)

    def turn(self, position: Any) -> tuple[Hashable, object, np.ndarray]:
        return self._first.turn(position)

    def board(self, env: int, agent: Hashable) -> str | None:
        games, index = self._holder(env)
        return games.board(index, agent)

    def move_name(self, env: int, agent: Hashable, action: int) -> str:
        games, index = self._holder(env)
        return games.move_name(index, agent, action)
