"""Plain Gymnasium envs, one or many."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from torchspecs._arguments import short_seed
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.native_masks import find_source, has_mask_method, refuse_hidden_mask
from torchspecs.envs.tables import AgentGroup


class GymBatch(Adapter):
    """Steps plain envs in a loop."""

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        self.gym_env = first = envs[0]
        source = find_source(*first.reset(), has_mask_method(first))
        if source is None:
            refuse_hidden_mask(first.unwrapped.observation_space)
        agent = AgentGroup((len(envs),), first.observation_space, first.action_space, mask=source)
        super().__init__(envs, {"": agent}, started=len(envs) == 1)

    def _reset(self, envs: list[int], seeds: list[int | None], options: Any) -> None:
        agent, observations = self.groups[""], []
        for env, seed in zip(envs, seeds, strict=True):
            simulator = self._simulators[env]
            observation, info = simulator.reset(seed=seed and short_seed(seed), options=options)
            agent.read_mask(env, observation, info, simulator)
            observations.append(observation)
        agent.observe(envs, observations)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        agent, results = self.groups[""], []
        chosen = agent.actions.each(actions[""])
        for env in envs:
            simulator = self._simulators[env]
            observation, reward, ended, cut, info = simulator.step(chosen[env])
            agent.read_mask(env, observation, info, simulator, done=ended or cut)
            results.append((observation, float(reward), ended, cut))
        observations, rewards, *flags = zip(*results, strict=True)
        agent.observe(envs, observations)
        agent.pay(envs, rewards)
        agent.finish(envs, *flags)
