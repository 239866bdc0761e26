"""PettingZoo envs, turn-based or parallel, raw or in TorchRL's wrapper."""

from typing import Any

from torchrl.envs import EnvBase

from torchspecs.envs.pettingzoo.adapter import PettingZooBatch
from torchspecs.envs.pettingzoo.torchrl_wrapper import with_active_agents


def adapt(env: Any) -> EnvBase:
    """One env, with no batch dimension."""
    if isinstance(env, EnvBase):
        return with_active_agents(env)
    return PettingZooBatch([env], batched=False)
