"""Credits each move with what follows it up to the agent's next turn.

No loss learns from the steps on which an agent waits, so no target may bootstrap from one.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, PPOLoss
from torchrl.objectives.multiagent import QMixerLoss

from torchspecs.algorithms.returns.advantage import AdvantageEstimator, agent_flags
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.losses.ppo import write_advantages


def credit_turns(group: Group, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
    """Correct a processed `[envs, time]` batch."""
    following = batch.get("next")
    decides = following.get(group.active_key) | agent_flags(group, as_batch(following), "done")
    # A team's value is learned at every step, whoever moves.
    if isinstance(loss, QMixerLoss) or decides.all():
        return batch
    batch = batch.clone(recurse=False)
    if isinstance(loss, PPOLoss):
        gamma = float(loss.value_estimator.gamma)
        lmbda = float(loss.value_estimator.lmbda)
        credited = estimate_advantages(AdvantageEstimator(group, gamma, lmbda), batch)
    else:
        credited = _skip_waits(group, batch, decides)
    # A move whose outcome lies beyond the batch has no target.
    return batch.set(group.active_key, credited)


def estimate_advantages(estimator: AdvantageEstimator, batch: TensorDictBase) -> Tensor:
    """Redo the advantages from the values that BenchMARL has left. Returns who has one."""
    key = estimator.group.key("state_value")
    value = batch.get(key).squeeze(-1)
    next_value = batch.get("next").get(key).squeeze(-1)
    credited = write_advantages(estimator, batch, value, next_value)
    assert credited is not None
    return credited


def _skip_waits(group: Group, batch: TensorDictBase, decides: Tensor) -> Tensor:
    """Make each agent's "next" its next turn or its end, and its reward all that it got until then.

    `decides`, `[envs, time, n_agents]`, marks the steps that lead to one of those.
    """
    following = batch.get("next")
    agents = following.get(group.name)
    states = as_batch(following)
    for name in ("done", "terminated"):
        agents.set(name, agent_flags(group, states, name).unsqueeze(-1))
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
    # The global state and the other groups, which critics and hooks read, follow the mover.
    last = torch.where(credited, ends, steps).amax(-1)
    following.update(following.exclude(group.name)[env_index.squeeze(-1), last])
    return credited
