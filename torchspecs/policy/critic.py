"""A group's trained value estimate, and the scale of the returns that it is learned in."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from torchspecs._compat.module_moves import Movable
from torchspecs.spec.batch import Batch, Key

if TYPE_CHECKING:
    from torchspecs.policy.actor import Actor

# What `train` takes as a group's `critic`. SAC takes several.
UsersCritic = nn.Module | Sequence[nn.Module] | None


class ReturnScale(Movable):
    """The running standard deviation of the discounted sums of a group's rewards."""

    host_buffers = ("moments",)
    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64, device="cpu"))

    def update(self, returns: Tensor) -> None:
        """Add these discounted sums."""
        seen = returns.cpu().double()
        self.moments += torch.stack([torch.ones_like(seen).sum(), seen.sum(), seen.square().sum()])

    @property
    def divisor(self) -> Tensor:
        """What rewards are divided by for learning: a float64 scalar, 1 before the first update."""
        count, total, squares = self.moments
        # The floor matters while all returns are equal, as before the first sparse reward.
        variance = (squares / count - (total / count) ** 2).clamp(min=1e-4 * squares / count + 1e-8)
        return torch.where(count > 0, variance.sqrt(), 1)


class Critic(nn.Module):
    """What `policy.value` calls. An algorithm's subclass holds the networks that this takes.

    It is no submodule of the policy, so a trained policy's `state_dict` fits an untrained one.

    Attributes:
        in_keys: The observations that it reads.
        built_from: The options and the user's critic that `add_critic` built it from.
        is_stale: Whether the policy has been given other weights than it was trained beside.
        runs_actor: Whether it values the actions that the mask and the actor's hooks allow.
    """

    runs_actor = True

    def __init__(self, in_keys: Iterable[Key]) -> None:
        super().__init__()
        self.in_keys = list(in_keys)
        self.scale = ReturnScale()
        self.built_from: tuple[Mapping[str, object], UsersCritic] = {}, None
        self.is_stale = False

    @property
    def scores_rows(self) -> bool:
        """Whether it sees each agent alone, and so also takes a batch with one agent per row."""
        return False

    @property
    def is_central(self) -> bool:
        """Whether it is known to read the other agents of its group."""
        return False

    def scaled_value(self, actor: "Actor", state: Batch) -> Tensor:
        """`forward` in the units that are learned. It may write into `state`."""
        raise NotImplementedError

    def forward(self, actor: "Actor", state: Batch) -> Tensor:
        """The `[*batch, n_agents]` values of raw states, in the units of the env's rewards."""
        value = self.scaled_value(actor, state.copy())
        return value * self.scale.divisor.to(value.dtype)
