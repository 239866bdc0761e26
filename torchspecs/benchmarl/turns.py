"""Credits each move with what follows it up to the agent's next turn.

No loss learns from the steps on which an agent waits, so no target may bootstrap from one.
"""

from collections.abc import Callable

import torch
from benchmarl.algorithms.common import Algorithm
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import PPOLoss
from torchrl.objectives.multiagent import QMixerLoss

from torchspecs.actions.groups import Group
from torchspecs.losses.advantage import DecisionGAE, agent_flags


class TurnCredit:
    """Stands in for an algorithm's `process_batch`, whose batches are `[envs, time]`."""

    def __init__(self, algorithm: Algorithm, groups: dict[str, Group]) -> None:
        self._algorithm = algorithm
        self._groups = groups
        self._process: Callable[[str, TensorDictBase], TensorDictBase] = algorithm.process_batch

    def __call__(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        batch = self._process(group, batch)
        loss = self._algorithm.get_loss_and_updater(group)[0]
        # A team's value is learned at every step, whoever moves.
        if group not in self._groups or isinstance(loss, QMixerLoss):
            return batch
        own = self._groups[group]
        following = batch.get("next")
        decides = following.get(own.active_key) | agent_flags(own, following, "done")
        if decides.all():
            return batch
        batch = batch.clone(recurse=False)
        if isinstance(loss, PPOLoss):
            credited = _estimate_advantages(own, batch, loss)
        else:
            credited = _skip_waits(own, batch, decides)
        # A move whose outcome lies beyond the batch has no target.
        return batch.set(own.active_key, credited)


def _estimate_advantages(group: Group, batch: TensorDictBase, loss: PPOLoss) -> Tensor:
    """Redo the advantages from the values that BenchMARL's own estimate has left."""
    gamma = float(loss.value_estimator.gamma)
    lmbda = float(loss.value_estimator.lmbda)
    value = batch.get(group.key("state_value")).squeeze(-1)
    next_value = batch.get("next").get(group.key("state_value")).squeeze(-1)
    DecisionGAE(group, loss.critic_network, gamma, lmbda).from_values(batch, value, next_value)
    return batch.pop(group.key("credited"))


def _skip_waits(group: Group, batch: TensorDictBase, decides: Tensor) -> Tensor:
    """Make each agent's "next" its next turn or its end, and its reward all that it got until then.

    `decides`, `[envs, time, n_agents]`, marks the steps that lead to one of those.
    """
    following = batch.get("next")
    agents = following.get(group.name)
    for name in ("done", "terminated"):
        agents.set(name, agent_flags(group, following, name).unsqueeze(-1))
    envs, length, size = decides.shape
    steps = torch.arange(length, device=decides.device).unsqueeze(-1)
    # For each step, the first from there on that decides; `length` if there is none.
    ends = torch.where(decides, steps, length).flip(1).cummin(1).values.flip(1)
    credited = batch.get(group.active_key) & (ends < length)
    ends = ends.clamp(max=length - 1)
    rewards = agents.get("reward").squeeze(-1)
    totals = rewards.double().cumsum(1)
    gathered = rewards + (totals.gather(1, ends) - totals).to(rewards.dtype)
    env_index = torch.arange(envs, device=ends.device).reshape(-1, 1, 1)
    agent_index = torch.arange(size, device=ends.device)
    agents = agents.apply(lambda value: value[env_index, ends, agent_index])
    following.set(group.name, agents.set("reward", gathered.unsqueeze(-1)))
    return credited
