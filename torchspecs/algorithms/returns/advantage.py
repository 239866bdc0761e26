"""Generalised advantage estimates for groups whose agents may wait or end on their own."""

from functools import reduce

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from torchspecs.algorithms.critics.stand_ins import StandIns
from torchspecs.algorithms.returns.scan import scan_backward
from torchspecs.errors import SetupError
from torchspecs.spec.groups import Group


def by_agent(group: Group, td: TensorDictBase, value: Tensor) -> Tensor:
    """Expand a `[*batch, 1]` or `[*batch, n_agents, 1]` entry to `[*batch, n_agents]`."""
    leading = group.leading_shape(td)
    value = value.squeeze(-1) if value.ndim > td.ndim else value
    return value.reshape(value.shape + (1,) * (len(leading) - value.ndim)).expand(leading)


def agent_flags(group: Group, td: TensorDictBase, name: str) -> Tensor:
    """The flag "done" or "terminated" of each agent, whether the env's flag or its own is set."""
    flags = [td.get(key, None) for key in dict.fromkeys([name, group.key(name)])]
    first, *others = (by_agent(group, td, flag) for flag in flags if flag is not None)
    return first | others[0] if others else first


def agent_rewards(group: Group, td: TensorDictBase) -> Tensor:
    """Each agent's reward in a "next" tensordict: its own, or else the one that all share."""
    reward = td.get(group.key("reward"), td.get("reward", None))
    if reward is None:
        raise SetupError(
            f"there is no reward at {group.key('reward')!r}, beside the action, or at the root."
            " Move it there, for instance with TorchRL's RenameTransform."
        )
    return by_agent(group, td, reward)


def active_agents(group: Group, td: TensorDictBase) -> Tensor | None:
    """Which agents act, as `[*batch, n_agents]`; None if all of them always do."""
    active = td.get(group.active_key, None)
    return None if active is None else active.reshape(group.leading_shape(td))


class DecisionGAE(TensorDictModuleBase):
    """GAE over each agent's own decisions, in a batch whose last dimension is time.

    Rewards that arrive while an agent waits go to its last move, and discounting counts its own
    moves. It writes `"advantage"`, `"value_target"` and, where agents can wait, `"credited"`:
    the moves whose outcome the batch holds, among those marked `"to_be_credited"` if any are.

    With `pays_the_dead` an inactive agent is dead, not waiting. As in MAPPO, each of its steps is
    discounted, or dying would bring later rewards nearer. It bootstraps from its `StandIns`.
    """

    def __init__(
        self,
        group: Group,
        critic: TensorDictModuleBase,
        gamma: float,
        lmbda: float,
        *,
        pays_the_dead: bool = False,
    ) -> None:
        super().__init__()
        self.pays_the_dead = pays_the_dead
        self._stand_ins = StandIns(group)
        self.group, self.critic, self.gamma, self.lmbda = group, critic, gamma, lmbda
        self.in_keys = [*critic.in_keys, "next"]
        self.out_keys = [group.key("advantage"), group.key("value_target")]

    def set_keys(self, **keys: object) -> None:
        """TorchRL's losses pass their keys on; ours follow from the group."""

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase, **_: object) -> TensorDictBase:
        if not tensordict.ndim:
            raise SetupError("advantages need a batch whose last dimension is time; got one step.")
        value, next_value = (
            by_agent(self.group, td, self.critic(td.copy()).get(self.group.key("state_value")))
            for td in (tensordict, tensordict.get("next"))
        )
        return self.from_values(tensordict, value, next_value)

    def valued_agents(self, td: TensorDictBase) -> Tensor | None:
        """The agents whose value in a state is learned and used; None for all."""
        return None if self.pays_the_dead else active_agents(self.group, td)

    def from_values(
        self, tensordict: TensorDictBase, value: Tensor, next_value: Tensor
    ) -> TensorDictBase:
        """`forward`, given the critic's `[*batch, n_agents]` values.

        Only those of `valued_agents`, and of an agent that is truncated, reach an advantage.
        """
        group, following = self.group, tensordict.get("next")
        acts = self.valued_agents(tensordict)
        acts_next = self.valued_agents(following)
        # A collector's ids tell whether the next row in time continues the same trajectory.
        ids = tensordict.get(("collector", "traj_ids"), None)
        everyone = torch.ones_like(value, dtype=torch.bool)
        reward = agent_rewards(group, following)
        active = active_agents(group, tensordict)
        share = torch.full_like(value, self.gamma * self.lmbda)
        if self.pays_the_dead and active is not None:
            alive_next = following.get(group.active_key).reshape(active.shape)
            self._stand_ins.compare(reward)
            value = self._stand_ins.values(value, active)
            next_value = self._stand_ins.values(next_value, alive_next)
            # A lambda of 1 passes over the value of the dead that have no stand-in.
            share.masked_fill_(~self._stand_ins.covered(alive_next), self.gamma)
        columns = (
            value,
            next_value,
            reward,
            share,
            agent_flags(group, following, "done"),
            agent_flags(group, following, "terminated"),
            everyone if acts is None else acts,
            everyone if acts_next is None else acts_next,
            everyone if ids is None else by_agent(group, tensordict, ids == ids.roll(-1, dims=-1)),
        )
        time = tensordict.ndim - 1
        results = self._scan(
            *(column.movedim(time, 0) for column in columns), waits=acts_next is not None
        )
        advantage, credited = (result.movedim(0, time) for result in results)
        tensordict.set(group.key("advantage"), advantage.unsqueeze(-1))
        tensordict.set(group.key("value_target"), (advantage + value).unsqueeze(-1))
        due = tensordict.get(group.key("to_be_credited"), None)
        flags = [flag for flag in (active, due) if flag is not None]
        if flags:
            tensordict.set(group.key("credited"), reduce(torch.logical_and, flags, credited))
        return tensordict

    def _scan(self, *columns: Tensor, waits: bool) -> tuple[Tensor, Tensor]:
        """Scan `[time, ...]` columns backwards; return advantages and which moves have one."""
        value, next_value, reward, share, done, terminated, acts, acts_next, goes_on = columns
        decides = done | acts_next
        # A move is credited if the batch reaches the agent's next decision or its episode's end.
        credited = acts & (scan_backward(decides, goes_on) if waits else decides)
        # `ahead` is a move's return. At a decision it takes the critic's value, and GAE's share of
        # the next move's advantage, `ahead - value`; between decisions it only gathers rewards.
        mixes = decides & goes_on & ~done & credited.roll(-1, 0)
        mixes[-1] = False
        last = self.gamma * next_value.masked_fill(terminated | ~decides, 0)
        terms = reward + last - share * value.roll(-1, 0).masked_fill(~mixes, 0)
        ahead = scan_backward(terms, torch.where(mixes, share, ~decides))
        return torch.where(credited, ahead - value, 0), credited
