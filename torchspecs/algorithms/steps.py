"""Reads one group's part of a batch of stored steps, for the off-policy losses."""

from functools import reduce

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.algorithms.critics.stand_ins import StandIns, pays_the_dead
from torchspecs.algorithms.returns.advantage import (
    active_agents,
    agent_flags,
    agent_rewards,
    by_agent,
)
from torchspecs.algorithms.returns.sequences import Outcome, continued
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import CONSTRAINT_NAMES, Constraints, all_allowed
from torchspecs.masks.legality import check_stored_actions
from torchspecs.missions.renumbering import EnvMissions
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import as_path
from torchspecs.spec.branches import is_allowed


class GroupSteps:
    """Flags are `[*batch, n_agents]`, and None where they would be set for every agent.

    Attributes:
        state_keys: The entries that show whether one step follows another.
        pays_the_dead: Whether an inactive agent is dead and still paid, rather than waiting.
    """

    def __init__(self, actor: Actor, env_missions: EnvMissions | None = None) -> None:
        self.actor = actor
        self._env_missions = env_missions
        self.group = actor.group
        self.pays_the_dead = pays_the_dead(actor)
        self.stand_ins = StandIns(actor.group)
        keys = [*actor.spec.observation_spec.keys(True, True), *actor.memory_keys]
        # A hook narrows the limits after "next" was written, so those may differ between steps.
        varying = {"is_init", *CONSTRAINT_NAMES}
        self.state_keys = [key for key in keys if as_path(key)[-1] not in varying]

    def states(self, batch: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Copies of the states acted on and of those reached, for nets and hooks to write into."""
        if not isinstance(batch, TensorDictBase) or batch.get("next", None) is None:
            raise SetupError(
                'the batch has no "next" entry. Pass steps as a rollout or a collector gives them.'
            )
        if not batch.ndim:
            raise SetupError("the batch is a single step; give it an axis: batch.unsqueeze(0).")
        now = batch.copy()
        following = batch.get("next").copy()
        if self._env_missions is not None:
            now = self._env_missions.seen(now)
            following = self._env_missions.seen(following)
        if self.actor.memory_keys:
            # Recurrent modules start again from the stored state wherever "is_init" is set.
            starts = ~continued(batch, self.state_keys).roll(1, -1).unsqueeze(-1)
            now.set("is_init", starts)
            following.set("is_init", starts)
        return now, following

    def live(self, batch: TensorDictBase) -> Tensor | None:
        """The agents whose episode had not ended before the step."""
        group = self.group
        if not group.prefix:
            return None
        before, after = (td.get(group.key("done"), None) for td in (batch, batch.get("next")))
        if before is None or after is None:
            return None
        # Game engines raise the flag for one step, on which the agent starts its next episode.
        return ~by_agent(group, batch, before & after)

    def acting(self, batch: TensorDictBase) -> Tensor | None:
        """The agents that chose an action."""
        return self._counted(batch, active_agents(self.group, batch))

    def valued(self, batch: TensorDictBase) -> Tensor | None:
        """The agents whose value is learned: those that act, and the dead that are still paid."""
        return self._counted(batch, None) if self.pays_the_dead else self.acting(batch)

    def _counted(self, batch: TensorDictBase, active: Tensor | None) -> Tensor | None:
        unpadded = batch.get(("collector", "mask"), None)
        flags = [active, self.live(batch)]
        flags.append(None if unpadded is None else by_agent(self.group, batch, unpadded))
        given = [flag for flag in flags if flag is not None]
        return reduce(torch.logical_and, given) if given else None

    def stored(self, batch: TensorDictBase, acting: Tensor | None) -> tuple[Tensor, Constraints]:
        """The stored choices and limits. An agent that did not act gets a choice that exists."""
        group = self.group
        constraints = self.actor.stored_constraints(batch)
        choices = group.read_actions(batch).discrete
        mask = all_allowed(group, batch) if constraints.mask is None else constraints.mask
        if self.actor.validate and is_eager():
            check_stored_actions(group, mask, choices, acting)
        if acting is None:
            return choices, constraints
        if not self.pays_the_dead:
            return choices * acting.unsqueeze(-1), constraints
        # The value of the dead is that of their no-op, whatever was stored for them.
        branches = mask.split(list(group.branches), -1)
        no_op = torch.stack([branch.byte().argmax(-1) for branch in branches], -1)
        return torch.where(is_allowed(mask, choices, group.branches), choices, no_op), constraints

    def outcome(
        self, following: TensorDictBase, next_value: Tensor, counted: Tensor | None
    ) -> Outcome:
        """What each single step led to."""
        group = self.group
        for name in ("reward", "terminated"):
            if following.get(group.key(name), None) is None and following.get(name, None) is None:
                raise SetupError(
                    f'the batch has no {name!r} under "next". Keep that entry in transforms and'
                    " buffers that select keys."
                )
        terminated = agent_flags(group, following, "terminated")
        known = torch.ones_like(terminated) if counted is None else counted
        return Outcome(agent_rewards(group, following), terminated, next_value, known)
