"""Reads figures: the numbers that a simulator puts in `info` at the end of an episode."""

import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from torchspecs.masks.discovery.names import is_certain

# What libraries put there for their own use. A name also stands for the entries below it.
_BOOKKEEPING = {
    *("done", "terminated", "truncated", "TimeLimit.truncated", "episode_limit", "reward", "prob"),
    *("final_info", "final_obs", "final_observation", "terminal_observation"),
    *("episode.r", "episode.l", "episode.t", "episode.episode_num"),
    *("env_id", "agent_id", "players.env_id", "players.id", "current_player", "elapsed_step"),
}
_MAX_DEPTH = 5  # An info may hold itself.
# An agent's group, and its index there.
Agent = tuple[str, int]


class Ending(NamedTuple):
    """The figures of one episode. `game` counts the env's resets since reading began.

    With no `agent`, they are the whole env's. The episode `is_interrupted` if the simulator was
    reset before its own end, as under a `StepCounter`.
    """

    env: int
    game: int
    agent: Agent | None
    figures: dict[str, float]
    is_interrupted: bool = False


Sink = Callable[[Ending], None]


class InfoReader:
    """Is told of resets and of infos, and passes the figures of each episode on to `sink`.

    Attributes:
        latest: By env, the info of its last step, where the adapter keeps that.
        latest_batch: The same for all envs, as one dict of arrays, and their number.
    """

    def __init__(self, sink: Sink, first_env: int = 0) -> None:
        self.latest: dict[int, object] = {}
        self.latest_batch: tuple[object, int] = (None, 0)
        self._sink = sink
        self._first_env = first_env
        self._games = Counter[int]()

    def interrupted(self, envs: Sequence[int]) -> None:
        """These envs are being reset in the midst of an episode, whose last step is the latest."""
        columns = list(_columns(*self.latest_batch, "", 0))
        for env in envs:
            row = {name: values[env] for name, values, given in columns if given[env]}
            figures = dict(_figures(self.latest.pop(env, row), "", 0))
            self._sink(Ending(self._first_env + env, self._games[env], None, figures, True))

    def began(self, envs: Sequence[int]) -> None:
        """These envs have been reset."""
        self._games.update(envs)

    def ended(self, env: int, info: object, agent: Agent | None = None) -> None:
        """Take the last info of an env's episode, or of one agent's."""
        if info is not None:
            self._pass_on(env, agent, dict(_figures(info, "", 0)))

    def ended_in_batch(self, envs: Sequence[int], done: np.ndarray, infos: object) -> None:
        """Take the infos of `envs` as one dict of arrays, where they are `done`."""
        rows = np.flatnonzero(done).tolist()
        if not rows:
            return
        if columns := list(_columns(infos, len(envs), "", 0)):
            for row in rows:
                info = {name: values[row] for name, values, given in columns if given[row]}
                self.ended(envs[row], info)

    def _pass_on(self, env: int, agent: Agent | None, figures: dict[str, float]) -> None:
        if figures:
            self._sink(Ending(self._first_env + env, self._games[env], agent, figures))


@lru_cache(maxsize=1024, typed=True)
def figure_name(parent: str, key: object) -> str | None:
    """The dotted name of an entry of an info; None for a mask or for bookkeeping."""
    # Half of a surrogate pair cannot be written to any file.
    own = str(key).encode(errors="backslashreplace").decode()
    name = f"{parent}.{own}" if parent else own
    return None if own[:1] in ("", "_") or name in _BOOKKEEPING or is_certain(own) else name


def _entries(info: object, parent: str, depth: int) -> Iterator[tuple[Any, str, Any]]:
    for key, value in info.items() if isinstance(info, Mapping) and depth < _MAX_DEPTH else ():
        if name := figure_name(parent, key):
            yield key, name, value


def _figures(info: object, parent: str, depth: int) -> Iterator[tuple[str, float]]:
    for _, name, value in _entries(info, parent, depth):
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            value = None if value.ndim else value.item()
        if not isinstance(value, numbers.Real):
            yield from _figures(value, name, depth + 1)
        elif value == value and (not isinstance(value, int) or value.bit_length() < 1024):
            yield name, float(value)  # NaN is how an env says that it has no value.


def _columns(infos: Any, size: int, parent: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
    """Each entry that has one value per env, and which envs gave it, as Gymnasium's "_key" says."""
    for key, name, value in _entries(infos, parent, depth):
        if isinstance(value, np.ndarray) and value.shape == (size,):
            yield name, value, infos.get(f"_{key}", [True] * size)
        else:
            yield from _columns(value, size, name, depth + 1)
