"""PettingZoo's games, for opponents, a search and a person."""

from __future__ import annotations

import random
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from torchspecs._compat.env_copies import shared_function
from torchspecs.envs.games import Games
from torchspecs.envs.tables import AgentGroup
from torchspecs.masks.discovery.places import ABSENT, Seat, member, wrappers_of
from torchspecs.simulators.pettingzoo.classic import (
    classic_board,
    classic_move_name,
    classic_text,
    hides_information,
    is_cooperative,
)
from torchspecs.simulators.pettingzoo.forks import Fork
from torchspecs.simulators.pettingzoo.play import Agent, Game, TurnBasedGame

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

_DICE = (np.random.Generator, np.random.RandomState, random.Random)


class ZooGames(Games):
    """`seats` has each agent's group and its place there. `seen` is by env and agent."""

    def __init__(
        self,
        games: Sequence[Game],
        seats: Mapping[Agent, tuple[AgentGroup, int]],
        seen: Mapping[tuple[int, Agent], object],
    ) -> None:
        self._games = games
        self._seats = seats
        self._seen = seen
        simulator = games[0].simulator
        # The players of such a game really move at once, as in rock-paper-scissors.
        self._moves_at_once = bool(_declared(simulator, "is_parallelizable"))
        self.shows_moves = not (games[0].turn_based and self._moves_at_once)
        self.is_cooperative = _declared(simulator, "cooperative")
        if self.is_cooperative is None:
            self.is_cooperative = is_cooperative(simulator.unwrapped)

    def observation(self, env: int, agent: Agent) -> object:
        return self._seen[env, agent]

    def search_problem(self) -> str | None:
        game = self._games[0]
        parts = [group.actions.parts for group, _ in self._seats.values()]
        if not game.turn_based:
            return "its players move at once"
        if not isinstance(game, TurnBasedGame):
            return "it is inside a parallel wrapper; pass the turn-based env itself"
        if self._moves_at_once:
            return "its players move at once, and a search would see the move that came first"
        if self.is_cooperative:
            return "its players are a team"
        hides = hides_information(game.simulator.unwrapped)
        if hides:
            return "it hides information, which a search would see"
        if hides is None and not _declared(game.simulator, "hides_nothing"):
            return (
                "a search plays ahead in copies of the env, where it would see any hidden card and"
                " the next dice. If the players see the whole state and no move depends on chance,"
                ' add "hides_nothing": True to the env\'s `metadata`'
            )
        name = _veiling_wrapper(game.simulator) if hides is False else None
        if name:
            return (
                f"its wrapper {name} changes what the players see, or has dice of its own, and a"
                " search would see through it. If it hides nothing and leaves nothing to chance,"
                ' write env.metadata = {**env.metadata, "hides_nothing": True}'
            )
        if name := shared_function(list(wrappers_of(game.simulator))):
            return (
                f"its attribute {name!r} holds a function that is tied to the real game, so a copy"
                " would move that one; make it a method"
            )
        is_plain = len(parts[0]) == 1 and parts[0][0].form == "discrete" and not parts[0][0].path
        if not is_plain or len(set(parts)) > 1:
            return "its players do not share one Discrete action space"
        return None

    def position(self, env: int) -> Fork:
        game = self._games[env]
        assert isinstance(game, TurnBasedGame)
        return Fork(game, list(self._seats), self._mask, self._start(game.acting[0]))

    def _start(self, agent: Agent) -> int:
        return sum(self._seats[agent][0].actions.parts[0].start)

    def _mask(
        self, simulator: AECEnv | ParallelEnv, agent: Agent, observation: object, info: object
    ) -> np.ndarray:
        group, place = self._seats[agent]
        seat = Seat(simulator, agent)
        if group.native:
            group.native.find(place, observation, info, seat)
        source = group.native.source_of(place) if group.native else None
        if source:
            return source.reader.read([source.place.read(observation, info, seat)])[0].copy()
        return np.ones(group.mask_size, bool)

    def identity(self, position: Fork) -> Hashable | None:
        return classic_board(position.simulator.unwrapped)

    def turn(self, position: Fork) -> tuple[Hashable, object, np.ndarray]:
        return position.mover, position.observation, position.mask

    def board(self, env: int, agent: Agent) -> str | None:
        simulator = self._games[env].simulator
        core = simulator.unwrapped
        if "ansi" in getattr(core, "metadata", {}).get("render_modes", ()):
            mode = getattr(core, "render_mode", None)
            core.render_mode = "ansi"
            try:
                text = core.render()
                return None if text is None else str(text)
            finally:
                core.render_mode = mode
        if text := classic_text(core, agent):
            return text
        in_turns = isinstance(self._games[env], TurnBasedGame)
        seen = simulator.observe(agent) if in_turns else self._seen.get((env, agent))
        if isinstance(seen, Mapping):
            seen = {name: value for name, value in seen.items() if name != "action_mask"}
            seen = seen["observation"] if list(seen) == ["observation"] else seen
        return _drawn(seen, self._seats[agent][0].mask_size)

    def move_name(self, env: int, agent: Agent, action: int) -> str:
        simulator = self._games[env].simulator
        meanings = member(simulator, "get_action_meanings")
        if meanings is not ABSENT:
            return str(meanings()[action])
        return classic_move_name(simulator.unwrapped, agent, action) or str(
            action + self._start(agent)
        )


def _declared(simulator: AECEnv | ParallelEnv, key: str) -> bool | None:
    """An entry of the outermost `metadata` that has it."""
    for layer in wrappers_of(simulator):
        metadata = getattr(layer, "metadata", None) or {}
        if key in metadata:
            return bool(metadata[key])
    return None


def _veiling_wrapper(simulator: AECEnv | ParallelEnv) -> str | None:
    """A wrapper that may hide something of an open game, unless it is declared not to."""
    if _declared(simulator, "hides_nothing"):
        return None
    for layer in wrappers_of(simulator):
        kind = type(layer)
        if kind.__module__.startswith("pettingzoo."):
            continue
        methods = (getattr(kind, name, None) for name in ("observe", "last"))
        changes_the_view = any(
            not method.__module__.startswith("pettingzoo.") for method in methods if method
        )
        if changes_the_view or any(isinstance(one, _DICE) for one in vars(layer).values()):
            return kind.__name__
    return None


def _drawn(observation: object, actions: int) -> str:
    """Two planes of 0 and 1 are read as a board, the observer's pieces first."""
    if isinstance(observation, Mapping):
        return "\n".join(f"{name}: {value}" for name, value in observation.items())
    planes = np.asarray(observation)
    if planes.ndim != 3 or planes.shape[2] != 2 or not np.isin(planes, (0, 1)).all():
        return str(planes)
    height, width, _ = planes.shape
    empty = (
        np.arange(actions).reshape(height, width).astype(str) if actions == height * width else "."
    )
    rows = np.where(planes[..., 0], "X", np.where(planes[..., 1], "O", empty)).tolist()
    if actions == width:
        rows.append([str(column) for column in range(width)])
    size = max(len(cell) for row in rows for cell in row)
    return "\n".join([*(" ".join(cell.rjust(size) for cell in row) for row in rows), "You are X."])
