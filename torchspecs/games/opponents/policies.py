"""Policies as opponents."""

from collections.abc import Sequence

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs._devices import device_of
from torchspecs.envs.transfer import acting_on
from torchspecs.games.opponents.base import Opponent
from torchspecs.kernels.branch_arrays import any_set
from torchspecs.masks.constraints import where_rows
from torchspecs.missions.renumbering import taking_trained_numbers, trained_entries
from torchspecs.networks.modes import eval_mode
from torchspecs.spec.batch import Batch, Key, next_key
from torchspecs.torchrl.policies.base import PolicyBase, act_of, actors_of


class PolicyOpponent(Opponent):
    """Each game is played by one of `policies`, drawn at random. They differ only in weights."""

    is_policy = True

    def __init__(self, env: EnvBase, name: str, policies: Sequence[TensorDictModuleBase]) -> None:
        super().__init__(env, name)
        actors = actors_of(policies[0]) if isinstance(policies[0], PolicyBase) else []
        trained = actors[0].spec.mission_names if actors else {}
        self._trained_missions = trained_entries(env, trained)
        self._policies = [taking_trained_numbers(policy) for policy in policies]
        # Each env's policy, by its index.
        self._drawn = torch.zeros(env.batch_size, dtype=torch.int64, device=env.device)
        # One memory serves them all, since a policy keeps an env for a whole game.
        self._memory: dict[Key, Tensor] = {}
        self._memory_keys = [key for actor in actors for key in actor.memory_keys]

    def begin(self, which: Tensor) -> None:
        if len(self._policies) > 1:
            drawn = torch.randint(len(self._policies), which.shape, device="cpu")
            self._drawn = torch.where(which, drawn.to(which.device), self._drawn)
        for key, held in self._memory.items():
            self._memory[key] = where_rows(which, torch.zeros_like(held), held)

    def act(self, state: Batch) -> Batch:
        groups = self.groups.values()
        action_keys = [key for group in groups for key in group.action_keys]
        state = state.like({**state, **self._trained_missions(state)})
        for key in self._memory_keys:
            state.pop(key, None)  # An env with a primer carries the other side's memory.
        state.update(self._memory)
        actions = state.like({})
        for index, policy in enumerate(self._policies):
            plays = self._drawn == index
            seen = state.copy()
            for group in groups:
                active = state[group.active_key]
                seen[group.active_key] = where_rows(plays, active, torch.zeros_like(active))
            if not any(any_set(seen[group.active_key]) for group in groups):
                continue
            acted = _act_on_own_device(policy, seen)
            for key in self._memory_keys:
                new = acted[next_key(key)]
                old = self._memory[key] if key in self._memory else torch.zeros_like(new)
                self._memory[key] = where_rows(plays, new, old)
            for key in action_keys:
                actions[key] = where_rows(plays, acted[key], actions.get(key))
        return actions


def _act_on_own_device(policy: TensorDictModuleBase, state: Batch) -> Batch:
    """An opponent from a run folder is on the CPU, wherever the env is."""
    home = state.device
    with eval_mode(policy):
        return acting_on(device_of(policy, home), act_of(policy), home)(state)
