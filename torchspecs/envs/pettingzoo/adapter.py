"""PettingZoo envs: raw ones, one or many, and those in TorchRL's own wrapper."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torchrl.data import Categorical
from torchrl.envs import EnvBase, PettingZooWrapper

from torchspecs._compat.torchrl_envs import WithActiveAgents, with_active_agents
from torchspecs.actions.groups import Group, groups_of, mask_spec
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.native_masks import find_source, offered_mask, stack_masks
from torchspecs.envs.pettingzoo.games import Agent, game_of
from torchspecs.envs.tables import AgentGroup, group_by_role
from torchspecs.envs.torchrl_envs import TorchRLEnv
from torchspecs.errors import SpecError


class PettingZooBatch(Adapter):
    """Steps PettingZoo envs in a loop. An env is done once all its agents are.

    A step of a turn-based game is one move. An agent that waits keeps its last observation.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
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
        groups = {
            name: AgentGroup((len(envs), len(some)), *spaces[some[0]], independent=True)
            for name, some in self.group_map.items()
        }
        super().__init__(envs, groups)
        # For each env, every agent's group and row.
        self._places = [
            {
                agent: (groups[name], env * len(some) + index)
                for name, some in self.group_map.items()
                for index, agent in enumerate(some)
            }
            for env in range(len(envs))
        ]

    def _observe(self, env: int, agent: Agent, observation: Any, info: Any) -> None:
        (group, row), game = self._places[env][agent], self._games[env]
        acts = agent in game.acting
        if acts or observation is not None:
            group.observe_one(row, observation)
            if acts or agent in game.ended:
                group.read_mask(row, observation, info, done=not acts)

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

    def _reset(self, envs: list[int], seeds: list[int | None], options: Any) -> None:
        for env, seed in zip(envs, seeds, strict=True):
            self._games[env].reset(seed, options, partial(self._observe, env))
        self._record_turns()

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        # A finished env stays as it ended, so that the others of a batch can play on.
        envs, native = [env for env in envs if not any(self._games[env].flags)], {}
        for name, group in self.groups.items():
            native[group] = group.actions.each(actions[name])
            if group.mask_size:  # Those who act or go out then get their own masks.
                group.arrays["action_mask"].reshape(self.num_envs, -1)[envs] = True
        for env in envs:
            game, places = self._games[env], self._places[env]
            chosen = {agent: native[places[agent][0]][places[agent][1]] for agent in game.acting}
            for agent, reward in game.step(chosen, partial(self._observe, env)).items():
                if reward:
                    group, row = places[agent]
                    group.arrays["reward"][row] = reward
        self._record_turns()


class TorchRLZoo(TorchRLEnv):
    """TorchRL's `PettingZooWrapper` or `PettingZooEnv`."""

    @classmethod
    def adapt(cls, env: PettingZooWrapper) -> EnvBase:
        """Give it masks and "active". It keeps its own groups, keys and encodings."""
        if isinstance(env, WithActiveAgents):
            return env
        groups, observations = groups_of(env), env.observation_spec.clone()
        for name, agents in env.group_map.items():
            observations[name, "active"] = Categorical(2, (len(agents),), env.device, torch.bool)
        observations.update(mask_spec(groups.values(), env.device))
        return with_active_agents(env, observations, partial(_mask, groups))


def _mask(groups: Mapping[str, Group], name: str, observation: Any, info: Any) -> Any:
    source = find_source(observation, info, has_method=False)
    mask = offered_mask(source, None, observation, info, done=True)
    group = groups[name]
    return source and stack_masks([mask], source, group.parts, group.spec.mask_size)[0]
