"""Refuses the envs whose steps show deaths or a team that the learner was not told of."""

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.algorithms.returns.advantage import active_agents, agent_flags, agent_rewards
from torchspecs.envs.deaths import pays_the_dead
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import SetupError
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.spec import tensor_spec_of

# So many are no coincidence.
_EPISODES = 16
_PAYMENTS = 16


class DeathCheck:
    """Watches a group until it shows that its inactive agents wait, or that they are dead.

    Those who wait come back. The dead never do.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._waits = False
        self._paid = 0

    def add(self, batch: Batch) -> None:
        """Raise once inactive agents have often been paid, and none has come back."""
        group = self._group
        following = batch.following()
        acts = None if self._waits else active_agents(group, batch)
        acts_next = active_agents(group, following)
        if acts is None or acts_next is None:
            return
        self._waits = bool((~acts & acts_next).any())
        is_paid = ~acts & (agent_rewards(group, following) != 0)
        if group.key("done") in batch:
            is_paid &= ~agent_flags(group, batch, "done")
        self._paid += int(is_paid.sum())
        if not self._waits and self._paid >= _PAYMENTS:
            raise SetupError(
                f'agents of {group} are paid while they are not "active", and none has acted again.'
                " If they are dead, write `pays_the_dead = True` in the env's class: taken as"
                " waiting, they would learn that death brings rewards nearer. If they wait for"
                " their turn, write `pays_the_dead = False`."
            )


class TeamCheck:
    """Watches the teams of an env until their rewards first differ."""

    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups
        self._differ = False
        self._first_reward: Tensor | None = None
        self._varies = False
        self._episodes = 0

    def add(self, batch: Batch) -> None:
        """Raise once all have shared their rewards for enough episodes."""
        if self._differ:
            return
        following = batch.following()
        rewards = torch.cat([agent_rewards(group, following) for group in self._groups], -1)
        self._differ = not (rewards == rewards[..., :1]).all()
        if self._first_reward is None:
            self._first_reward = rewards.flatten()[0].clone()
        # Opponents, too, may all pay one price for every step.
        self._varies |= bool((rewards != self._first_reward).any())
        self._episodes += int(following["done"].sum())
        if not self._differ and self._varies and self._episodes >= _EPISODES:
            raise SetupError(
                f"the groups {[group.name for group in self._groups]} learn as separate teams, but"
                f" have had equal rewards in all {self._episodes} episodes."
                ' If they are one team, write `"cooperative": True` in a PettingZoo env\'s'
                " `metadata`, or `cooperative = True` in a VMAS scenario's class. If not, write"
                " False."
            )


def checks_for(env: EnvBase, *, learns_as_teams: bool) -> list[DeathCheck | TeamCheck]:
    """A check for each thing that the env leaves unsaid, and that the learner depends on."""
    groups = list(groups_of(env).values())
    checks: list[DeathCheck | TeamCheck] = []
    if pays_the_dead(env) is None:
        checks += [DeathCheck(group) for group in groups]
    is_unsaid = getattr(simulation_of(env), "cooperative", False) is None
    if learns_as_teams and is_unsaid and len(tensor_spec_of(env).team(groups[0])) < len(groups):
        checks.append(TeamCheck(groups))
    return checks
