"""Policies as opponents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.games.opponents.base import Opponent
from torchspecs.kernels.branch_arrays import any_set
from torchspecs.masks.constraints import where_rows
from torchspecs.missions.renumbering import taking_trained_numbers, trained_entries
from torchspecs.networks.modes import eval_mode
from torchspecs.spec.batch import Batch, Key, next_key
from torchspecs.torchrl.policies.base import PolicyBase, act_of, actors_of


class PolicyOpponent(Opponent):
    """Each game is played by one of `policies`, drawn at random. They keep their own memory."""

    is_policy = True

    def __init__(self, env: EnvBase, name: str, policies: Sequence[Any]) -> None:
        super().__init__(env, name)
        # Their missions are renumbered here.
        self._policies = [taking_trained_numbers(policy) for policy in policies]
        self._drawn = torch.zeros(env.batch_size, dtype=torch.int64, device=env.device)
        self._memories = [_blank_memory(policy, env) for policy in policies]
        first = policies[0]  # The others are copies of it.
        trained = actors_of(first)[0].spec.mission_names if isinstance(first, PolicyBase) else {}
        self._as_trained = trained_entries(env, trained)

    def begin(self, which: Tensor) -> None:
        if len(self._policies) > 1:
            drawn = torch.randint(len(self._policies), which.shape, device="cpu")
            self._drawn = torch.where(which, drawn.to(which.device), self._drawn)
        for memory in self._memories:
            for key, held in memory.items():
                memory[key] = where_rows(which, torch.zeros_like(held), held)

    @torch.no_grad()
    def act(self, state: Batch) -> Batch:
        groups = self.groups.values()
        renumbered = self._as_trained(state)
        actions = state.like({})
        for number, memory in enumerate(self._memories):
            plays = self._drawn == number
            seen = state.like({**state, **renumbered, **memory})
            for group in groups:
                active = state[group.active_key]
                seen[group.active_key] = where_rows(plays, active, torch.zeros_like(active))
            if not any(any_set(seen[group.active_key]) for group in groups):
                continue
            if memory:
                seen["is_init"] = torch.zeros_like(plays).unsqueeze(-1)
            acted = _run(self._policies[number], seen)
            for key, held in memory.items():
                memory[key] = where_rows(plays, acted[next_key(key)], held)
            for key in (key for group in groups for key in group.action_keys):
                actions[key] = where_rows(plays, acted[key], actions.get(key))
        return actions


def _run(policy: Any, state: Batch) -> Batch:
    home = state.device
    device = next((weight.device for weight in policy.parameters()), home)
    with eval_mode(policy):
        if device == home:
            return act_of(policy)(state)
        acted = act_of(policy)(state.map(lambda value: value.to(device), state.batch_size))
    return acted.map(lambda value: value.to(home), state.batch_size)


def _blank_memory(policy: Any, env: EnvBase) -> dict[Key, Tensor]:
    memory = {}
    for actor in actors_of(policy) if isinstance(policy, PolicyBase) else ():
        for key in actor.memory_keys:
            shape = actor.spec.observation_spec[key].shape
            memory[key] = torch.zeros(*env.batch_size, *shape, device=env.device)
    return memory
