"""The interface between the training loop and a learning algorithm."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import nn
from torchrl.envs import EnvBase

from torchspecs.algorithms.undeclared import checks_for
from torchspecs.masks.rules import Rules
from torchspecs.policy.actor import Actor
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import Nets
from torchspecs.spec.batch import Batch
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.policies.base import PolicyBase
from torchspecs.training.options import Options

Policy = TypeVar("Policy", bound=PolicyBase)
AnyActor = TypeVar("AnyActor", bound=Actor)


def for_updates(actor: AnyActor, device: torch.device) -> AnyActor:
    """`actor`, on an accelerator without the checks that would make the host wait per minibatch.

    The stored steps passed those when they were taken, and a NaN shows in the gradient.
    """
    return actor if device.type == "cpu" else replace(actor, validate=False)


class BatchCheck(Protocol):
    """Raises if the batches show an env that the algorithm would learn wrongly from."""

    def add(self, batch: Batch) -> None: ...


class Algorithm(ABC, Generic[Policy]):
    """Trains a policy in place. `env` is for its specs only: the loop does all the stepping.

    Attributes:
        device: That of the policy and its critics.
        output: What a tensordict net of its policy writes.
        summary: A line to show before training, such as the size of a replay buffer.
    """

    output: ClassVar[str] = "logits"
    summary = ""

    def __init__(self, env: EnvBase, policy: Policy, options: Options) -> None:
        self.policy = policy
        self.options = options
        self.device = torch.device(options.device)
        self._checks: list[BatchCheck] = [*checks_for(env, learns_as_teams=self._learns_as_teams)]

    @property
    def _learns_as_teams(self) -> bool:
        return bool(self.options.central_critic)

    def _check(self, batch: Batch) -> None:
        for check in self._checks:
            check.add(batch)

    @staticmethod
    @abstractmethod
    def build_policy(spec: Spec, net: Nets, mask_hook: Rules, options: Options) -> Policy:
        """An untrained policy around `net`. `load` calls this too, and builds no algorithm."""

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> Critic | None:
        """An untrained `actor.critic`, around the user's `own` if given. `load` calls this too.

        The run saves it, so `state_dict` leaves it out.
        """
        return None

    @abstractmethod
    def update(self, batch: Batch, progress: float) -> dict[str, float]:
        """Learn from an `[envs, time]` batch, and return figures: each gets a metrics column.

        `batch` is on the CPU, where reading its values costs no wait: send `self.device` what the
        networks need. `progress` runs from 0 to 1. Leave `batch` unchanged, and copy whatever is
        kept of it.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What resuming needs besides the policy and critics, as tensors and built-in types."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, whose tensors are on the CPU. The policy is already restored."""

    def play_one_seat(self) -> None:
        """Learn against an opponent: in each game, only one agent's moves are the policy's."""
        self._checks = []

    def restart(self) -> None:
        """The next batch begins new episodes, though those of the last one have not ended."""

    def resume_at(self, progress: float) -> None:
        """Set what a resumed run's first batch is collected with."""

    def experience(self) -> dict[str, Any] | None:
        """What is too large to save every few seconds, and what resuming can do without."""
        return None

    def load_experience(self, experience: dict[str, Any]) -> None:
        """Restore an `experience`, after `load_state_dict`. It may be older than the weights."""
