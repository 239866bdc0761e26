"""Generalised advantage estimates, for agents that may wait, die or end on their own."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchspecs._devices import moved
from torchspecs.algorithms.critics.stand_ins import StandIns
from torchspecs.errors import SetupError
from torchspecs.kernels.scan import scan_backward
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    *,
    done: Tensor,
    terminated: Tensor,
    acts: Tensor,
    acts_next: Tensor,
    continues: Tensor,
    gamma: float,
    lmbda: Tensor | float,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2016), over each agent's own moves.

        A = r + gamma V(s') - V(s) + gamma lambda A'

    s' and A' belong to the agent's next move, and r is all that it is paid until then. V(s') is 0
    after a termination, and A' is 0 wherever the episode or the batch ends first.

    Args:
        reward: `[time, ...]`, as all the tensors are.
        value: The value of the state before each step. It is used only where the agent `acts`.
        next_value: That of the state after it. It is used only where `acts_next` or `done`.
        done: Whether the agent's episode ends with the step.
        terminated: Whether it ends for good, and not at a time limit.
        acts: Whether the agent moves in the step, rather than waits.
        acts_next: Whether it moves in the next one.
        continues: Whether the next row in time is the same env's next step.
        gamma: The discount per move.
        lmbda: The share of the next move's advantage that a move gets.

    Returns:
        The advantages, and which moves are credited: the batch reaches the agent's next move or its
        episode's end. The advantage of any other step is 0.
    """
    decides = done | acts_next
    credited = acts & scan_backward(decides, continues)
    mixes = decides & ~done & continues & credited.roll(-1, 0)
    mixes[-1] = False
    share = gamma * lmbda * mixes.to(value.dtype)
    # `returns` is A + V(s). At a decision it takes V(s') and its share of A', which is the next
    # step's `returns - value`. Between decisions it only gathers rewards.
    bootstrap = gamma * next_value.masked_fill(terminated | ~decides, 0)
    terms = reward + bootstrap - share * value.roll(-1, 0).masked_fill(~mixes, 0)
    returns = scan_backward(terms, share.masked_fill(~decides, 1))
    return torch.where(credited, returns - value, 0), credited


class Advantages(NamedTuple):
    """What PPO learns from, each as `[*batch, *agents]`.

    Attributes:
        credited: The moves that have an advantage; None if every agent always moves.
    """

    advantage: Tensor
    value_target: Tensor
    credited: Tensor | None


class AdvantageEstimator:
    """Reads the arguments of `gae` from one group's steps, whose last batch axis is time.

    With `pays_the_dead` an inactive agent is dead, not waiting. As in MAPPO, each of its steps is
    discounted, or dying would bring later rewards nearer. It bootstraps from its `StandIns`.
    """

    def __init__(
        self, group: Group, gamma: float, lmbda: float, *, pays_the_dead: bool = False
    ) -> None:
        self.group = group
        self.gamma = gamma
        self.lmbda = lmbda
        self.pays_the_dead = pays_the_dead
        self._stand_ins = StandIns(group)

    def valued_agents(self, states: Batch) -> Tensor:
        """The agents whose value in these states is learned and used."""
        active = None if self.pays_the_dead else active_agents(self.group, states)
        if active is not None:
            return active
        return torch.ones(self.group.leading_shape(states), dtype=torch.bool, device=states.device)

    def __call__(self, steps: Batch, value: Tensor, next_value: Tensor) -> Advantages:
        """The advantages, from a critic's `[*batch, *agents]` values before and after each step."""
        self.compare_rewards(steps)
        return self.advantages(steps, value, next_value)

    def compare_rewards(self, steps: Batch) -> None:
        """Find out whether the living can stand in for the dead. The host reads `steps` for it."""
        if self.pays_the_dead and self.group.active_key in steps:
            self._stand_ins.compare(agent_rewards(self.group, steps.following()))

    def advantages(self, steps: Batch, value: Tensor, next_value: Tensor) -> Advantages:
        """A call's result, once `compare_rewards` has seen these steps."""
        group = self.group
        following = steps.following()
        reward = agent_rewards(group, following)
        active = active_agents(group, steps)
        lmbda = torch.full_like(value, self.lmbda)
        if self.pays_the_dead and active is not None:
            alive_next = following[group.active_key].reshape(active.shape)
            value = self._stand_ins.values(value, active)
            next_value = self._stand_ins.values(next_value, alive_next)
            # A lambda of 1 passes over the value of the dead that have no stand-in.
            lmbda = lmbda.masked_fill(~self._stand_ins.covered(alive_next), 1)
        # A collector's ids tell where a flattened batch goes on with another trajectory.
        ids = steps.get(("collector", "traj_ids"))
        continues = torch.ones_like(value, dtype=torch.bool)
        if ids is not None:
            ids = moved(ids, value.device)  # TorchRL may leave them on the CPU.
            continues = by_agent(group, steps, ids == ids.roll(-1, -1))
        columns = {
            "reward": reward,
            "value": value,
            "next_value": next_value,
            "done": agent_flags(group, following, "done"),
            "terminated": agent_flags(group, following, "terminated"),
            "acts": self.valued_agents(steps),
            "acts_next": self.valued_agents(following),
            "continues": continues,
            "lmbda": lmbda,
        }
        time = len(steps.batch_size) - 1
        by_time = {name: column.movedim(time, 0) for name, column in columns.items()}
        advantage, credited = (each.movedim(0, time) for each in gae(**by_time, gamma=self.gamma))
        return Advantages(
            advantage, advantage + value, None if active is None else active & credited
        )


def by_agent(group: Group, states: Batch, value: Tensor) -> Tensor:
    """Expand a `[*batch, 1]` or `[*batch, n_agents, 1]` entry to `[*batch, n_agents]`."""
    leading = group.leading_shape(states)
    if value.ndim > len(states.batch_size):
        value = value.squeeze(-1)
    if value.shape == leading:
        return value
    return value.reshape(value.shape + (1,) * (len(leading) - value.ndim)).expand(leading)


def agent_flags(group: Group, states: Batch, name: str) -> Tensor:
    """The flag "done" or "terminated" of each agent, whether the env's flag or its own is set."""
    flags = [states.get(key, None) for key in dict.fromkeys([name, group.key(name)])]
    first, *others = (by_agent(group, states, flag) for flag in flags if flag is not None)
    return first | others[0] if others else first


def agent_rewards(group: Group, following: Batch) -> Tensor:
    """Each agent's reward in the states after a step: its own, or else the one that all share."""
    reward = following.get(group.key("reward"), following.get("reward", None))
    if reward is None:
        raise SetupError(
            f"there is no reward at {group.key('reward')!r}, beside the action, or at the root."
            " Move it there, for instance with TorchRL's RenameTransform."
        )
    return by_agent(group, following, reward)


def active_agents(group: Group, states: Batch) -> Tensor | None:
    """Which agents act, as `[*batch, n_agents]`; None if all of them always do."""
    active = states.get(group.active_key, None)
    return None if active is None else active.reshape(group.leading_shape(states))
