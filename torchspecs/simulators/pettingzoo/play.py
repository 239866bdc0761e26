"""PettingZoo's two interfaces, turn-based and parallel, behind one."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchspecs._compat.env_copies import fork
from torchspecs._extras import require
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.step_results import wrong_result
from torchspecs.errors import SimulatorError
from torchspecs.masks.discovery.places import wrappers_of
from torchspecs.simulators.pettingzoo.internals import (
    game_in_turns,
    is_bare_converter,
    position,
    without_checks,
)

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

Agent = Hashable
# Takes an agent, its observation and its info, before the simulator can refill them.
Observer = Callable[[Agent, object, object], None]
_FIVE_DICTS = "(observations, rewards, terminations, truncations, infos), each a dict by agent"


class Game:
    """One simulator, and how its last reset or step left it.

    A subclass's `reset` and `step` report what each agent sees. `step` plays the actions of those
    `acting`, and returns the rewards that this pays to anyone.

    Attributes:
        acting: Who acts next or, once the game is truncated, would have.
        ended: `(terminated, truncated)` of each agent that is out.
        flags: `(terminated, truncated)` of the game, which ends with its last agent.
    """

    turn_based = True

    def __init__(self, simulator: AECEnv | ParallelEnv) -> None:
        self.simulator = simulator
        self._seed: int | None = None
        self.acting: list[Agent] = []
        self.ended: dict[Agent, tuple[bool, bool]] = {}
        self.flags = (False, False)

    def _next_seed(self, seed: int | None) -> int | None:
        # Hanabi forgets a seed at its next reset, and takes none above 31 bits.
        if seed is None:
            seed = self._seed
        if seed is None:
            return None
        self._seed = random.Random(seed).getrandbits(64)
        return seed % 2**31

    def _finish(self, last: list[Agent], next_up: list[Agent]) -> None:
        flags = [self.ended[agent] for agent in last]
        self.flags = all(ended for ended, _ in flags), any(cut for _, cut in flags)
        self.acting = [agent for agent in next_up if agent in last and not self.ended[agent][0]]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_position": list(position(self.simulator.unwrapped))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for owner, attributes in state.pop("_position"):
            vars(owner).update(attributes)
        vars(self).update(state)


class TurnBasedGame(Game):
    """An `AECEnv`. Agents are observed at the start, on their turns, and as they go out."""

    def __init__(self, simulator: AECEnv | ParallelEnv) -> None:
        super().__init__(simulator)
        self._state = without_checks(simulator)
        self._mask: list[int] = []

    def reset(self, seed: int | None, options: ResetOptions, observe: Observer) -> None:
        self.simulator.reset(seed=self._next_seed(seed), options=options)
        self.acting = [self._state.agent_selection]
        self.ended = {}
        self.flags = (False, False)
        self._present = list(self._state.agents)
        for agent in self._present:
            self._show(agent, observe)

    def step(self, actions: Mapping[Agent, object], observe: Observer) -> Mapping[Agent, float]:
        action = actions[self.acting[0]]
        mask = self._mask
        # The wrappers' checks take half as long as a move, and would pass an allowed one anyway.
        if type(action) is int and 0 <= action < len(mask) and mask[action] == 1:
            self._state.step(action)
        else:
            if self.simulator is not self._state:  # They judge by the last mask that they saw.
                self.simulator.observe(self.acting[0])
            self.simulator.step(action)
        rewards = dict(self._state.rewards)
        last: list[Agent] = []
        # An agent that is out gets one more turn, on which it must pass None.
        for _ in range(len(self._present) + len(self._state.agents) + 1):
            selected = self._state.agent_selection
            self.acting = []
            last += self._take_out(observe)
            if not self._present:
                self._finish(last, [selected])
                return rewards
            if selected in self._present:
                self.acting = [selected]
                self._show(selected, observe)
                return rewards
            self.simulator.step(None)
        raise SimulatorError(
            f"the env keeps selecting {selected!r}, who is out of the game. Its step() must call"
            " self._was_dead_step(action) for an agent that is terminated or truncated."
        )

    def forked(self) -> TurnBasedGame:
        """A copy to play ahead in."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), ended=dict(self.ended))
        other.simulator = other._state = fork(list(wrappers_of(self._state)))
        return other

    def show_mover(self, observe: Observer) -> None:
        """Observe the agent who acts next once more."""
        self._show(self.acting[0], observe)

    def _take_out(self, observe: Observer) -> list[Agent]:
        """Bring `ended` up to date, and return who has just gone out."""
        agents = self._state.agents
        ended = self._state.terminations
        cut = self._state.truncations
        before = self._present
        self._present = [a for a in agents if not (ended[a] or cut[a])]
        if before == self._present:
            return []
        gone = [agent for agent in before if agent not in self._present]
        for agent in gone:
            listed = agent in agents
            self.ended[agent] = (bool(ended[agent]), bool(cut[agent])) if listed else (True, False)
            if listed:
                self._show(agent, observe)
        for agent in self._present:
            self.ended.pop(agent, None)
        return gone

    def _show(self, agent: Agent, observe: Observer) -> None:
        observation = self._state.observe(agent)
        if agent in self.acting:
            mask = observation.get("action_mask") if isinstance(observation, dict) else None
            self._mask = mask.tolist() if isinstance(mask, np.ndarray) else []
        observe(agent, observation, self._state.infos.get(agent, {}))


class ParallelGame(Game):
    """A `ParallelEnv`. Every live agent acts on every step, unless it wraps a turn-based game."""

    def __init__(self, simulator: AECEnv | ParallelEnv) -> None:
        super().__init__(simulator)
        self._turns = game_in_turns(simulator)
        self.turn_based = self._turns is not None

    def _next_up(self) -> list[Agent]:
        if self._turns is not None and self._present:
            return [self._turns.agent_selection]
        return self._present

    def reset(self, seed: int | None, options: ResetOptions, observe: Observer) -> None:
        observations, infos = self.simulator.reset(seed=self._next_seed(seed), options=options)
        self._present = list(self.simulator.agents)
        self.ended = {}
        self.flags = (False, False)
        self.acting = self._next_up()
        for agent in self._present:
            observe(agent, observations.get(agent), infos.get(agent, {}))

    def step(self, actions: Mapping[Agent, object], observe: Observer) -> Mapping[Agent, float]:
        before = self._present
        chosen = {agent: actions[agent] for agent in self.acting}
        result = self.simulator.step(chosen)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise wrong_result(self.simulator, result, _FIVE_DICTS)
        observations, rewards, ended, cut, infos = result
        self._present = [a for a in self.simulator.agents if not (ended.get(a) or cut.get(a))]
        self.acting = self._next_up()
        gone = [agent for agent in before if agent not in self._present]
        for agent in gone:
            self.ended[agent] = bool(ended.get(agent) or not cut.get(agent)), bool(cut.get(agent))
        for agent in self._present:
            self.ended.pop(agent, None)
        for agent in self.acting:
            observe(agent, observations.get(agent), infos.get(agent, {}))
        for agent in gone:
            observe(agent, observations.get(agent), infos.get(agent, {}))
        if not self.acting:
            self._finish(gone, gone)
        return rewards


def game_of(env: AECEnv | ParallelEnv) -> TurnBasedGame | ParallelGame:
    """The game that plays a PettingZoo env."""
    if is_bare_converter(env):  # It would observe every agent on every move.
        return TurnBasedGame(game_in_turns(env))
    parallel = isinstance(env, require("pettingzoo", "pettingzoo").ParallelEnv)
    return ParallelGame(env) if parallel else TurnBasedGame(env)
