"""What PPO asks of a critic, and how a policy holds one."""

from collections.abc import Iterable

from torch import Tensor, nn

from torchspecs.policy.actor import Actor
from torchspecs.policy.critic import Critic
from torchspecs.spec.batch import Batch, Key


class ValueNet(nn.Module):
    """Maps raw states to each agent's value, in the units that are learned.

    Attributes:
        in_keys: The entries that it reads.
    """

    def __init__(self, in_keys: Iterable[Key]) -> None:
        super().__init__()
        self.in_keys = list(in_keys)

    @property
    def scores_rows(self) -> bool:
        """Whether it sees each agent alone, and so also takes a batch with one agent per row."""
        return False

    @property
    def is_central(self) -> bool:
        """Whether it is one of ours that lays the agents of its group side by side."""
        return False

    def forward(self, states: Batch) -> Tensor:
        """`[*batch, *agents]`."""
        raise NotImplementedError


class StateValue(Critic):
    """A `ValueNet`, with the scale of the returns that it learns."""

    runs_actor = False

    def __init__(self, net: ValueNet) -> None:
        super().__init__(net.in_keys)
        self.net = net

    @property
    def scores_rows(self) -> bool:
        return self.net.scores_rows

    @property
    def is_central(self) -> bool:
        return self.net.is_central

    def scaled_value(self, actor: Actor, states: Batch) -> Tensor:
        value: Tensor = self.net(states)
        return value
