"""Value decomposition networks: Q-learning for a team that shares one return."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchspecs.algorithms.cooperation import CooperationCheck
from torchspecs.algorithms.dqn import DQN, BestValue, q_values
from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.algorithms.td import (
    Outcome,
    TDSettings,
    summed_targets,
    targets_at_next_turn,
    value_loss,
)
from torchspecs.errors import SetupError, SpecError
from torchspecs.policy.actor import Actor
from torchspecs.torchrl.policies.q_policy import MaskedQPolicy
from torchspecs.training.options import Options

# From the agents' `[*batch, n_agents]` values, and which of them act, to the team's `[*batch]`.
Mix = Callable[[Tensor, Tensor], Tensor]


def vdn_sum(values: Tensor, acting: Tensor) -> Tensor:
    """A team's value in VDN (Sunehag et al., 2018), from `[..., n_agents]` to `[...]`.

    Q_team = the sum of Q_i over the agents i that act
    """
    return torch.where(acting, values, 0).sum(-1)


def team_loss(
    team: Sequence[GroupSteps], settings: TDSettings, mix: Mix = vdn_sum, next_mix: Mix = vdn_sum
) -> Figures:
    """The `value_loss` of a team's value, against a target from the mean reward of all its agents.

    An agent that has left earns 0.

    Args:
        team: One group, or several if its agents' spaces differ.
        settings: The loss's.
        mix: Gives the team's value before the steps.
        next_mix: Gives the value after them that the target takes.
    """
    first = team[0]
    values = [q_values(steps, settings) for steps in team]
    live = _joined(steps.filled(steps.live) for steps in team)
    acted = _joined(steps.filled(steps.acting) for steps in team)
    terminated = _joined(steps.terminated for steps in team)
    done = _joined(steps.done for steps in team)
    acts_next = _joined(_acts_next(steps) for steps in team) & ~terminated
    anyone_acts_next = acts_next.any(-1)
    if first.stand_ins is not None:
        # Once all are dead, their no-ops hold the value of what the team is still to get.
        valued = _joined(steps.filled(steps.valued) for steps in team)
        acted = acted | (valued & ~acted.any(-1, keepdim=True))
        acts_next = acts_next | (~terminated & ~anyone_acts_next.unsqueeze(-1))

    with torch.no_grad():
        outcome = Outcome(
            reward=torch.where(live, _joined(steps.reward for steps in team), 0).mean(-1),
            next_value=next_mix(_joined(q.next_value for q in values), acts_next),
            terminated=(terminated | ~live).all(-1),
            done=done.all(-1),
            counted=acted.any(-1),
            acts_next=anyone_acts_next,
        )
    if first.stand_ins is None:
        if first.in_sequences:
            _refuse_an_unclear_end(first, outcome, done, live)
        target, counted = targets_at_next_turn(first, outcome, settings)
    else:
        sums_on = ~anyone_acts_next
        greedy_next = [q.greedy_next for q in values if q.greedy_next is not None]
        if greedy_next:
            sums_on = sums_on | torch.stack(greedy_next).all(0)
        target = summed_targets(first, outcome, settings.gamma, sums_on)
        counted = outcome.counted
    value = mix(_joined(q.taken for q in values), acted)
    return value_loss(first.batch, [value], target, counted, settings.distance)


def _joined(by_group: Iterable[Tensor]) -> Tensor:
    """The groups' agents, side by side."""
    return torch.cat(list(by_group), -1)


def _acts_next(steps: GroupSteps) -> Tensor:
    return steps.filled(steps.live if steps.acts_next is None else steps.acts_next)


def _refuse_an_unclear_end(steps: GroupSteps, team: Outcome, done: Tensor, live: Tensor) -> None:
    """Where an agent's "done" stays set, the team only waits. Game engines clear it again."""
    team_waits = ~team.acts_next & ~team.done
    ends = done & live & team_waits.unsqueeze(-1)
    if not ends.any():
        return
    is_cleared = (ends & ~done.roll(-1, -2)).any(-1)
    if (is_cleared & steps.continues).any():
        raise SetupError(
            f"an agent of group {steps.actor.group.name!r} ends on a step after which none acts,"
            ' and its "done" is then cleared. So it is unclear whether the team\'s episode is over.'
            ' Keep the "done" of dead agents set, or train each on its own with "iql".'
        )


class VDN(DQN):
    """A team's value is the sum of its agents' values."""

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> BestValue:
        if len(actor.group.agent_shape) != 1:
            found = "several agent axes" if actor.group.agent_shape else "a single agent"
            raise SpecError(
                f"{options.algorithm} mixes the values of a team of agents, and {actor.group} has"
                f' {found}. Use algorithm="dqn".'
            )
        return DQN.build_critic(actor, own, options)

    def __init__(self, env: EnvBase, policy: MaskedQPolicy, options: Options) -> None:
        self._plays_one_seat = False
        super().__init__(env, policy, options)
        for team in self.teams:
            groups = [actor.group for actor in team]
            self._checks.append(CooperationCheck(env, groups, options.algorithm))

    @property
    def _learns_as_teams(self) -> bool:
        return not self._plays_one_seat

    def play_one_seat(self) -> None:
        """The other agents are opponents, so each learns from its own rewards."""
        self._plays_one_seat = True
        super().play_one_seat()

    def _find_teams(self) -> list[list[Actor]]:
        teams = [actor.spec.team(actor.group) for actor in self.actors]
        distinct = {team[0].name: team for team in teams}.values()
        actors = {actor.group.name: actor for actor in self.actors}
        return [[actors[group.name] for group in team] for team in distinct]

    def _loss(self, team: list[GroupSteps], settings: TDSettings) -> tuple[Tensor, Figures]:
        if self._plays_one_seat:
            return super()._loss(team, settings)
        loss = self._team_loss(team, settings)["loss"]
        return loss, {"value_loss": loss}

    def _team_loss(self, team: list[GroupSteps], settings: TDSettings) -> Figures:
        return team_loss(team, settings)
