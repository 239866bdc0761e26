"""Adds to TorchRL's own PettingZoo wrapper what masks need of it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torchrl.data import Categorical
from torchrl.envs import EnvBase, PettingZooWrapper

from torchspecs._compat.torchrl_envs import WithActiveAgents, with_active_agents
from torchspecs.actions.groups import Group, groups_of, mask_spec
from torchspecs.envs.native_masks import find_source, offered_mask, stack_masks
from torchspecs.envs.torchrl_envs import TorchRLEnv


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
    return source and stack_masks([mask], source, groups[name].parts)[0]
