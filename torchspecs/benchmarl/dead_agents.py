"""Leaves dead agents out of BenchMARL's losses, which would average over every agent."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import DiscreteSACLoss, LossModule
from torchrl.objectives.multiagent import QMixerLoss

from torchspecs.actions.groups import Group


def leave_out_the_dead(loss: LossModule, group: Group) -> None:
    """Make `loss` the mean over the living. A team's value is mixed from theirs alone."""
    if isinstance(loss, QMixerLoss):
        for mixer in {loss.mixer_network, loss.global_value_network[-1]}:
            mixer.register_forward_pre_hook(partial(_zero_dead_values, group))
    else:
        loss.reduction = "none"
        loss.register_forward_hook(partial(_reduced, group))


def mean_of_the_living(values: Tensor, alive: Tensor) -> Tensor:
    """0 if nobody is alive."""
    return torch.where(alive, values.reshape(alive.shape), 0).sum() / alive.sum().clamp(min=1)


def _zero_dead_values(group: Group, mixer: nn.Module, args: tuple[Any, ...]) -> None:
    td, key = args[0], group.key("chosen_action_value")
    td.set(key, torch.where(td.get(group.active_key).unsqueeze(-1), td.get(key), 0))


def _reduced(
    group: Group, loss: nn.Module, args: tuple[Any, ...], terms: TensorDictBase
) -> TensorDictBase:
    alive = args[0].get(group.active_key)
    means = {
        name: mean_of_the_living(value, alive) if name.startswith("loss") else value.mean()
        for name, value in terms.items()
    }
    if isinstance(loss, DiscreteSACLoss):  # Unreduced, it reports no temperature.
        means["alpha"] = loss.log_alpha.detach().exp()
    return TensorDict(means)
