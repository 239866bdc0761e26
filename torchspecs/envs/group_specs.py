"""The specs and done flags of envs whose agents, in groups, finish on their own."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

FLAGS = ("done", "terminated", "truncated")


def set_group_specs(env: EnvBase, groups: Mapping[str, tuple[int, Composite, Composite]]) -> None:
    """Give `env` its specs, from each group's size and one agent's observations and actions."""
    observations, actions, rewards, flags = Composite(), Composite(), Composite(), done_spec()
    for name, (size, seen, chosen) in groups.items():
        observations[name], actions[name] = seen.expand(size), chosen.expand(size)
        rewards[name] = Composite(reward=Unbounded(torch.Size([1]))).expand(size)
        flags[name] = done_spec(size)
    env.observation_spec = observations.expand(env.batch_size)
    env.full_action_spec = actions.expand(env.batch_size)
    env.full_reward_spec = rewards.expand(env.batch_size)
    env.full_done_spec = flags.expand(env.batch_size)


def done_spec(*shape: int) -> Composite:
    """The spec of the three flags, each `[*shape, 1]`."""
    flag = Categorical(2, torch.Size([*shape, 1]), dtype=torch.bool)
    return Composite({name: flag.clone() for name in FLAGS}, shape=torch.Size(shape))


def done_flags(done: Tensor, truncated: Tensor | None = None) -> dict[str, Tensor]:
    """The three flags, as new tensors. What is done and not truncated has terminated."""
    cut = torch.zeros_like(done) if truncated is None else truncated & done
    return {"done": done.clone(), "terminated": done & ~cut, "truncated": cut}
