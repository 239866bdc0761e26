"""The interface between the training loop and a learning algorithm."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.actions.rules import Rules
from torchspecs.policies.base import PolicyBase
from torchspecs.policies.group_net import Nets
from torchspecs.training.options import Options

Policy = TypeVar("Policy", bound=PolicyBase)


class Algorithm(ABC, Generic[Policy]):
    """Trains a policy in place. `env` is for its specs only: the loop does all the stepping."""

    def __init__(self, env: EnvBase, policy: Policy, options: Options) -> None:
        self.policy, self.options = policy, options

    @staticmethod
    @abstractmethod
    def build_policy(env: EnvBase, net: Nets, mask_hook: Rules, options: Options) -> Policy:
        """An untrained policy around `net`. `load` calls this too, and builds no algorithm."""

    @abstractmethod
    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        """Learn from an `[envs, time]` batch, and return figures: each gets a metrics column.

        `progress` runs from 0 to 1. Leave `batch` unchanged, and copy whatever is kept of it.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What resuming needs besides the policy's weights, as tensors and built-in types."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, whose tensors are on the CPU. The policy is already restored."""
