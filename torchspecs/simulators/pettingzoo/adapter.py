"""PettingZoo envs: raw ones, one or many, and those in TorchRL's own wrapper."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, PettingZooWrapper

from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.games import Games
from torchspecs.envs.step_results import one_number
from torchspecs.envs.tables import AgentGroup, group_by_role, teams_of
from torchspecs.errors import SetupError, SpecError
from torchspecs.masks.discovery.native import NativeMask
from torchspecs.masks.discovery.places import Seat, wrappers_of
from torchspecs.simulators.pettingzoo.games import ZooGames
from torchspecs.simulators.pettingzoo.play import Agent, game_of
from torchspecs.simulators.pettingzoo.state import GlobalState
from torchspecs.spec.groups import groups_of, mask_spec
from torchspecs.torchrl.envs.foreign import TorchRLEnv
from torchspecs.torchrl.internals.envs import WithActiveAgents, with_active_agents

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv


class PettingZooBatch(Adapter):
    """Steps PettingZoo envs in a loop. An env is done once all its agents are.

    A step of a turn-based game is one move. An agent that waits keeps its last observation.
    """

    group_map: dict[str, list[Agent]]

    def __init__(self, envs: Sequence[AECEnv | ParallelEnv]) -> None:
        first = envs[0]
        agents = list(getattr(first, "possible_agents", ()))
        if not agents:
            raise SpecError(
                f"the env {type(first.unwrapped).__name__} lists no `possible_agents`. Tensors need"
                " a row for each agent that may ever join, so set that attribute."
            )
        self._games = [game_of(env) for env in envs]
        self.turn_based = self._games[0].turn_based
        spaces = {a: (first.observation_space(a), first.action_space(a)) for a in agents}
        self.group_map = group_by_role(spaces)
        # Unequal players who take turns are the two sides of a game, more often than a team.
        metadata = getattr(first.unwrapped, "metadata", {})
        self.cooperative = metadata.get("cooperative", False if self.turn_based else None)
        self.teams = teams_of(self.group_map, self.cooperative)
        groups = {
            name: AgentGroup((len(envs), len(some)), *spaces[some[0]], independent=True)
            for name, some in self.group_map.items()
        }
        super().__init__(envs, groups)
        self._offered = None if "state" in groups else GlobalState.offered(self._games[0])
        self._state: GlobalState | None = None
        self.set_state_use(None)
        # For each env, every agent's group and row.
        self._places = [
            {
                agent: (groups[name], env * len(some) + index)
                for name, some in self.group_map.items()
                for index, agent in enumerate(some)
            }
            for env in range(len(envs))
        ]
        self._indices = {
            agent: (name, index)
            for name, some in self.group_map.items()
            for index, agent in enumerate(some)
        }
        self._seen: dict[tuple[int, Agent], object] = {}
        together = () if self.turn_based else agents
        self._seats = [{agent: Seat(env, agent, together) for agent in agents} for env in envs]

    def set_state_use(self, use: bool | None) -> None:
        """Read `state()` at any cost (True), never (False), or if it is small and works (None)."""
        state = None if use is False else self._state or self._offered
        if use and not state and "state" not in self.groups:
            state = GlobalState.required(self._games[0])
        self.state_use = use
        self._state = state
        if state is None:
            self.root_spec = None
            self.root.arrays.pop("state", None)
            return
        self.root_spec = Composite(state=Unbounded(torch.Size(state.shape), dtype=torch.float32))
        self.root.arrays.setdefault("state", np.zeros((self.num_envs, *state.shape), np.float32))

    def games(self) -> Games | None:
        seats = {agent: (self.groups[name], at) for agent, (name, at) in self._indices.items()}
        return ZooGames(self._games, seats, self._seen) if len(seats) > 1 else None

    def _probe(self) -> None:
        game = self._games[0]

        def search(agent: Agent, observation: object, info: object) -> None:
            group, row = self._places[0][agent]
            seat = self._seats[0][agent]
            if agent in game.acting and observation is None:
                raise _no_observation(agent)
            if group.native and agent in game.acting:
                group.native.find(row, observation, info, seat)
            elif group.native and not group.native.found.source:
                # One who waits may show an empty mask, so its layout is settled on its first turn.
                group.native.search(observation, info, seat)

        game.reset(None, None, search)
        for name, native in self.native_masks.items():
            native.note_hidden(_observation_spaces(self.simulator, self.group_map[name][0]))
        if not any(native.found.source for native in self.native_masks.values()):
            return
        for name, native in self.native_masks.items():
            waits = not any(agent in game.acting for agent in self.group_map[name])
            if waits and not (native.found.source or native.found.suspects):
                native.found = native.found._replace(source="searched on its first turn")

    def _observe(self, env: int, agent: Agent, observation: object, info: object) -> None:
        group, row = self._places[env][agent]
        game = self._games[env]
        acts = agent in game.acting
        if acts and observation is None:
            raise _no_observation(agent)
        if not acts and self.infos and agent in game.ended:
            self.infos.ended(env, info, self._indices[agent])
        if acts or observation is not None:
            group.observe_one(row, observation)
            self._seen[env, agent] = observation
            if acts or agent in game.ended:
                seat = self._seats[env][agent] if acts else None
                group.read_mask(row, observation, info, seat, done=not acts)

    def _record_turns(self) -> None:
        for group in self.groups.values():
            for key in ("active", "terminated", "truncated"):
                group.arrays[key].fill(False)
        for game, places in zip(self._games, self._places, strict=True):
            for agent in game.acting:
                group, row = places[agent]
                group.arrays["active"][row] = True
            for agent, flags in game.ended.items():
                group, row = places[agent]
                group.arrays["terminated"][row], group.arrays["truncated"][row] = flags
        self.root.finish(self.root.rows, *zip(*(game.flags for game in self._games), strict=True))

    def _record_states(self, envs: list[int]) -> None:
        if self._state:
            for env in envs:
                out = self.root.arrays["state"][env]
                self._state.read(self._games[env], out, required=bool(self.state_use))

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        for env, seed in zip(envs, seeds, strict=True):
            self._games[env].reset(seed, options, partial(self._observe, env))
        self._record_turns()
        self._record_states(envs)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        # A finished env stays as it ended, so that the others of a batch can play on.
        envs = [env for env in envs if not any(self._games[env].flags)]
        native = {}
        for name, group in self.groups.items():
            native[group] = group.actions.each(actions[name])
            group.allow_all(envs)  # Those who act or go out then get their own masks.
        for env in envs:
            game = self._games[env]
            places = self._places[env]
            chosen = {agent: native[places[agent][0]][places[agent][1]] for agent in game.acting}
            for agent, reward in game.step(chosen, partial(self._observe, env)).items():
                if type(reward) not in (int, float) and reward is not None:
                    reward = one_number(reward, f"the agent {agent!r}", "Add its parts up.")
                if reward:
                    group, row = places[agent]
                    group.arrays["reward"][row] = reward
        self._record_turns()
        self._record_states(envs)


class TorchRLZoo(TorchRLEnv):
    """TorchRL's `PettingZooWrapper` or `PettingZooEnv`."""

    is_opaque = False

    def __init__(self, env: PettingZooWrapper) -> None:
        super().__init__(env)
        self.turn_based = not env.parallel

    @classmethod
    def adapt(cls, env: PettingZooWrapper) -> EnvBase:
        """Give it masks and "active". It keeps its own groups, keys and encodings."""
        if isinstance(env, WithActiveAgents):
            return env
        groups = groups_of(env)
        observations = env.observation_spec.clone()
        for name, agents in env.group_map.items():
            observations[name, "active"] = Categorical(2, (len(agents),), env.device, torch.bool)
        observations.update(mask_spec(groups.values(), env.device))
        return with_active_agents(env, observations, _WrapperMasks(env))

    def games(self) -> Games | None:
        return Games() if len(self._env.possible_agents) > 1 else None

    @property
    def native_masks(self) -> dict[str, NativeMask]:
        return self._env.mask_reader.natives if isinstance(self._env, WithActiveAgents) else {}

    def _probe(self) -> None:
        self._env.reset()
        for name, native in self.native_masks.items():
            native.note_hidden(_observation_spaces(self.simulator, self._env.group_map[name][0]))
            if native.is_joint:
                raise SetupError(
                    "TorchRL's PettingZoo wrapper has no room for a joint mask. Pass the PettingZoo"
                    " env itself to ts.with_mask."
                )


class _WrapperMasks:
    """Gives the mask of one agent of TorchRL's wrapper as an array, or None."""

    def __init__(self, env: PettingZooWrapper) -> None:
        self._group_map = env.group_map
        self._together = env.possible_agents if env.parallel else ()
        groups = groups_of(env).items()
        self.natives = {name: NativeMask(group.parts) for name, group in groups if group.branches}

    def __call__(
        self,
        simulator: AECEnv | ParallelEnv,
        name: str,
        index: int,
        observation: object,
        info: object,
    ) -> np.ndarray | None:
        agent = self._group_map[name][index]
        native = self.natives[name]
        acts = agent in (simulator.agents if self._together else [simulator.agent_selection])
        seat = Seat(simulator, agent, self._together) if acts else None
        if not (acts or native.is_reported or native.found.source):
            native.search(observation, info, None)
        # The wrapper does not say whether the agent is done.
        if acts and observation is not None:
            native.find(index, observation, info, seat)
        native.offer(index, index, observation, info, seat, True)
        return next((masks["action_mask"][0] for _, masks in native.take()), None)


def _no_observation(agent: Agent) -> SetupError:
    return SetupError(
        f"the agent {agent!r} is to act, and the env gives it no observation. Return one for every"
        " agent in `env.agents`, or end that agent's episode in `terminations`."
    )


def _observation_spaces(env: AECEnv | ParallelEnv, agent: Agent) -> list[object]:
    return [layer.observation_space(agent) for layer in wrappers_of(env)]
