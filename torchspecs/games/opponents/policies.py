"""Policies as opponents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase

from torchspecs.envs.codecs import Arrays
from torchspecs.games.opponents.base import Opponent
from torchspecs.missions.renumbering import taking_trained_numbers, trained_entries
from torchspecs.networks.modes import eval_mode
from torchspecs.policy.arrays import policy_on_arrays
from torchspecs.policy.base import PolicyBase, actors_of
from torchspecs.spec.batch import as_path


class PolicyOpponent(Opponent):
    """Each game is played by one of `policies`, drawn at random. They keep their own memory."""

    is_policy = True

    def __init__(self, env: EnvBase, name: str, policies: Sequence[Any]) -> None:
        super().__init__(env, name)
        # Their missions are renumbered here.
        self._policies = [taking_trained_numbers(policy) for policy in policies]
        envs = self.layout.num_envs
        self._drawn = np.zeros(envs, np.int64)
        self._memories = [_blank_memory(policy, envs) for policy in policies]
        first = policies[0]  # The others are copies of it.
        trained = actors_of(first)[0].env.mission_names if isinstance(first, PolicyBase) else {}
        self._as_trained = trained_entries(env, trained)

    def begin(self, envs: np.ndarray) -> None:
        if len(self._policies) > 1:
            drawn = torch.randint(len(self._policies), envs.shape, device="cpu").numpy()
            self._drawn = np.where(envs, drawn, self._drawn)
        for memory in self._memories:
            for state in memory.values():
                state[envs] = 0

    @torch.no_grad()
    def act(self, state: Arrays) -> Arrays:
        groups, actions, state = self.groups.values(), Arrays(), state | self._as_trained(state)
        for number, memory in enumerate(self._memories):
            envs, own = self._drawn == number, {**state, **memory}
            for group in groups:
                own[group.active_key] = (state[group.active_key].T & envs).T
            if not any(own[group.active_key].any() for group in groups):
                continue
            if memory:
                own["is_init"] = np.zeros((len(envs), 1), bool)
            self._run(self._policies[number], own)
            for key, held in memory.items():
                held[envs] = own["next", *as_path(key)][envs]
            for key in (key for group in groups for key in group.action_keys):
                actions[key] = actions[key] if key in actions else own[key].copy()
                actions[key][envs] = own[key][envs]
        return actions

    def _run(self, policy: Any, state: Arrays) -> None:
        device = next((weight.device for weight in policy.parameters()), torch.device("cpu"))
        with eval_mode(policy):
            if device.type == "cpu":
                policy_on_arrays(policy, self.layout)(state)
            else:
                state.update(self.layout.arrays(policy(self.layout.tensordict(state).to(device))))


def _blank_memory(policy: Any, envs: int) -> Arrays:
    memory = {}
    for actor in actors_of(policy) if isinstance(policy, PolicyBase) else ():
        for key in actor.memory_keys:
            shape = actor.env.observation_spec[key].shape[actor.env.ndim :]
            memory[key] = np.zeros((envs, *shape), np.float32)
    return memory
