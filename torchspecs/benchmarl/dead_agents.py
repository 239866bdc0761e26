"""Leaves agents that do not act out of BenchMARL's losses, which would average over every agent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.objectives import DiscreteSACLoss, LossModule, SACLoss
from torchrl.objectives.multiagent import QMixerLoss

from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group

# The terms that fit a value. All others are the policy's. DQN calls its one term "loss".
_VALUE_TERMS = {"loss", "loss_critic", "loss_qvalue"}


@dataclass(frozen=True)
class Roster:
    """Tells a group's agents apart in a state. Each result is `[*batch, n_agents]`.

    Attributes:
        pays_the_dead: Whether an inactive agent is dead, and shares the team's later rewards.
    """

    group: Group
    pays_the_dead: bool

    @property
    def keys(self) -> list[NestedKey]:
        """The entries that `dead` reads."""
        return [self.group.active_key, self.group.key("terminated")]

    def active(self, td: TensorDictBase) -> Tensor:
        """Those whose action the env uses."""
        return td.get(self.group.active_key)

    def dead(self, td: TensorDictBase) -> Tensor:
        """Those who will not act again, as against those who wait."""
        inactive = ~self.active(td)
        return inactive if self.pays_the_dead else inactive & self._terminated(td)

    def in_team_value(self, td: TensorDictBase) -> Tensor:
        """Those who stand for the team's value: the active, or else all who may still be paid."""
        active = self.active(td)
        nobody_acts = ~active.any(-1, keepdim=True)
        return active | (nobody_acts & ~self._terminated(td))

    def _terminated(self, td: TensorDictBase) -> Tensor:
        flags = td.get(self.group.key("terminated"), None)
        return torch.zeros_like(self.active(td)) if flags is None else flags.squeeze(-1)

    def hide_the_dead(self, td: TensorDictBase, keys: list[NestedKey]) -> None:
        """Zero their observations among `keys`, for a network that sees the whole team.

        This is MAPPO's death masking. Many envs repeat a dead agent's last observation, which
        would pass for that of a living one.
        """
        dead = self.dead(td)
        for key in keys:
            if as_path(key)[0] == self.group.name:
                value = td.get(key)
                rows = dead.reshape(*dead.shape, *(1,) * (value.ndim - dead.ndim))
                td.set(key, value.masked_fill(rows, 0))


def leave_out_the_dead(
    loss: LossModule, roster: Roster, valued_in: Callable[[TensorDictBase], Tensor]
) -> None:
    """Make a group's loss the mean over those who act, and mix a team's value from theirs.

    `valued_in` gives the agents whose own value is learned in a state.
    """
    if isinstance(loss, QMixerLoss):
        for mixer in {loss.mixer_network, loss.global_value_network[-1]}:
            mixer.register_forward_pre_hook(partial(_prepare_mixing, roster))
        return
    loss.reduction = "none"
    loss.register_forward_hook(partial(_reduced, roster, valued_in))


def mean_of_the_living(values: Tensor, alive: Tensor) -> Tensor:
    """0 if nobody is alive."""
    return torch.where(alive, values.reshape(alive.shape), 0).sum() / alive.sum().clamp(min=1)


def _prepare_mixing(roster: Roster, mixer: TensorDictModule, args: tuple[TensorDictBase]) -> None:
    (td,) = args
    values_key, *state_keys = mixer.in_keys
    counted = roster.in_team_value(td).unsqueeze(-1)
    td.set(values_key, torch.where(counted, td.get(values_key), 0))
    roster.hide_the_dead(td, state_keys)


def _reduced(
    roster: Roster,
    valued_in: Callable[[TensorDictBase], Tensor],
    loss: nn.Module,
    args: tuple[TensorDictBase],
    terms: TensorDictBase,
) -> TensorDictBase:
    (td,) = args
    active = roster.active(td)
    valued = valued_in(td)
    means = {}
    for name, value in terms.items():
        if name.startswith("loss"):
            means[name] = mean_of_the_living(value, valued if name in _VALUE_TERMS else active)
        else:
            means[name] = value.mean()
    if isinstance(loss, DiscreteSACLoss | SACLoss):  # Unreduced, they report no temperature.
        means["alpha"] = loss.log_alpha.detach().exp()
    # A prioritised buffer would otherwise favour the errors that nothing ever corrects.
    priority_key = getattr(loss.tensor_keys, "priority", None)
    priority = td.get(priority_key, None) if priority_key else None
    if priority is not None:
        td.set(priority_key, priority * valued.reshape(priority.shape))
    return TensorDict(means)
