"""VDN and QMIX for a team whose unequal spaces put it in several groups.

BenchMARL gives each group a loss and a mixer. Here the team's value is the sum of those mixers',
which is still monotonic in each agent's value, and each loss fits its own share of that sum.
"""

from functools import partial

import torch
from benchmarl.algorithms.common import Algorithm
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, step_mdp
from torchrl.objectives.multiagent import QMixerLoss

from torchspecs.algorithms.returns.advantage import agent_rewards
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.spec import tensor_spec_of


def join_team(algorithm: Algorithm, env: EnvBase, group: Group) -> list[str]:
    """Make `group`'s loss that of its whole team. Returns the other groups that it then reads."""
    members = tensor_spec_of(env).team(group)
    team = {each: algorithm.get_loss_and_updater(each.name)[0] for each in members}
    if len(team) == 1 or not all(isinstance(loss, QMixerLoss) for loss in team.values()):
        return []
    own = algorithm.get_loss_and_updater(group.name)[0]
    own.register_forward_pre_hook(partial(_set_reward, team))
    return [each.name for each in team if each.name != group.name]


@torch.no_grad()
def _set_reward(
    team: dict[Group, QMixerLoss], own: QMixerLoss, args: tuple[TensorDictBase]
) -> None:
    """Move the other groups' terms of the team's TD error into the reward."""
    (td,) = args
    following = td.get("next")
    states = as_batch(following)
    rewards = torch.cat([agent_rewards(group, states) for group in team], -1)
    reward = rewards.mean(-1, keepdim=True)
    for loss in team.values():
        if loss is not own:
            future = _next_value(loss, td).masked_fill(following.get("terminated"), 0)
            reward = reward + loss.value_estimator.gamma * future - _value(loss, td)
    following.set("reward", reward)


def _value(loss: QMixerLoss, td: TensorDictBase) -> Tensor:
    """A group's mixed value of the actions that it took."""
    keys = loss.tensor_keys
    action = td.get(keys.action).unsqueeze(-1)
    with loss.local_value_network_params.to_module(loss.local_value_network):
        td = loss.local_value_network(td.clone(recurse=False))
    td.set(keys.local_value, td.get(keys.action_value).gather(-1, action))
    with loss.mixer_network_params.to_module(loss.mixer_network):
        return loss.mixer_network(td).get(keys.global_value)


def _next_value(loss: QMixerLoss, td: TensorDictBase) -> Tensor:
    """Its mixed value of the best next actions, by the target networks."""
    with loss.target_local_value_network_params.to_module(loss.local_value_network):
        td = loss.local_value_network(step_mdp(td.clone(recurse=False), keep_other=False))
    with loss.target_mixer_network_params.to_module(loss.mixer_network):
        return loss.mixer_network(td).get(loss.tensor_keys.global_value)
