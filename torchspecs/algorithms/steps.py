"""Reads one group's part of a batch of stored steps, for the off-policy losses."""

from collections.abc import Iterable
from functools import cached_property, reduce

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs._devices import moved
from torchspecs.algorithms.critics.stand_ins import StandIns
from torchspecs.algorithms.returns.advantage import (
    active_agents,
    agent_flags,
    agent_rewards,
    by_agent,
)
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import CONSTRAINT_NAMES, all_allowed
from torchspecs.masks.legality import check_stored_actions
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import Batch, Key, as_path, next_key
from torchspecs.spec.branches import is_allowed

# TorchRL's names. The first is False for steps that only fill up a sequence, and the second is the
# number of env steps that a transition covers.
UNPADDED_KEY = ("collector", "mask")
N_STEP_KEY = "steps_to_next_obs"


class GroupSteps:
    """Tensors are `[*batch, *agents]`. A flag is None where it would be set for every agent.

    Args:
        actor: The group's.
        batch: Steps, with the states that they led to under "next".
        stand_ins: From `stand_ins_for`. They remember the rewards of earlier batches.
        in_sequences: Whether neighbours along the last batch axis may be consecutive steps. If
            not, a loss makes the same calls for every batch, and so can be recorded.

    Attributes:
        now: A copy of the states that were acted in, for nets and hooks to write into.
        following: The same for the states that were reached.
        live: Whether the agent's episode had not ended before the step.
        acting: Whether it chose an action.
        valued: Whether its value is learned: it acts, or is dead and still paid.
        acts_next: Whether it is active in the state that was reached.
        mask: The mask that was acted under, with one more axis.
        choices: `[*batch, *agents, branches]`. An agent that did not act has one that exists.
    """

    def __init__(
        self, actor: Actor, batch: Batch, stand_ins: StandIns | None, *, in_sequences: bool
    ) -> None:
        group = actor.group
        self.actor = actor
        self.batch = batch
        self.stand_ins = stand_ins
        self.in_sequences = in_sequences
        self.now = batch.copy()
        self.following = batch.following()
        self._require_outcomes()
        if actor.memory_keys:
            # Recurrent modules start again from the stored memory wherever "is_init" is set.
            starts = ~self.continues.roll(1, -1).unsqueeze(-1)
            self.now["is_init"] = starts
            self.following["is_init"] = starts

        self.reward = agent_rewards(group, self.following)
        self.terminated = agent_flags(group, self.following, "terminated")
        self.acts_next = active_agents(group, self.following)
        self.live = self._live()
        unpadded = by_agent(group, batch, batch[UNPADDED_KEY]) if UNPADDED_KEY in batch else None
        self.acting = _all_of(self.live, unpadded, active_agents(group, batch))
        self.valued = self.acting if stand_ins is None else _all_of(self.live, unpadded)

        mask = actor.stored_constraints(batch).mask
        self.mask = all_allowed(group, batch) if mask is None else mask
        self.choices = self._choices()

    @property
    def may_read(self) -> bool:
        """Whether the host may look at values. With the checks off, it waits for no accelerator."""
        return self.actor.validate or self.reward.is_cpu

    @cached_property
    def done(self) -> Tensor:
        """Whether the agent's episode ends with the step."""
        return agent_flags(self.actor.group, self.following, "done")

    @cached_property
    def continues(self) -> Tensor:
        """Whether each `[*batch]` step is followed by the next one of its episode."""
        keys = [*self.actor.spec.observation_spec.keys(True, True), *self.actor.memory_keys]
        # A hook narrows the constraints after "next" was written, so those may differ.
        varying = {"is_init", *CONSTRAINT_NAMES}
        return _continues(self.batch, [key for key in keys if as_path(key)[-1] not in varying])

    def filled(self, flags: Tensor | None) -> Tensor:
        """One of the flags, as a tensor in every case."""
        return torch.ones_like(self.terminated) if flags is None else flags

    def discount(self, gamma: float, like: Tensor) -> Tensor | float:
        """`gamma ** n` for transitions that cover n steps, in the shape and dtype of `like`."""
        if N_STEP_KEY not in self.batch:
            return gamma
        n_step = self.batch[N_STEP_KEY].reshape(self.batch.batch_size)
        return spread(gamma ** n_step.to(like.dtype), like)

    def _require_outcomes(self) -> None:
        for name in ("reward", "terminated"):
            if name not in self.following and self.actor.group.key(name) not in self.following:
                raise SetupError(
                    f'the batch has no {name!r} under "next". Keep that entry in transforms and'
                    " buffers that select keys."
                )

    def _live(self) -> Tensor | None:
        group = self.actor.group
        key = group.key("done")
        if not (group.prefix and key in self.batch and key in self.following):
            return None
        # Game engines raise the flag for one step, on which the agent starts its next episode.
        return ~by_agent(group, self.batch, self.batch[key] & self.following[key])

    def _choices(self) -> Tensor:
        group = self.actor.group
        choices = group.read_actions(self.batch).discrete
        if self.actor.validate and is_eager():
            check_stored_actions(group, self.mask, choices, self.acting)
        if self.acting is None:
            return choices
        if self.stand_ins is None:
            return choices * self.acting.unsqueeze(-1)
        # The value of the dead is that of their no-op, whatever was stored for them.
        branches = self.mask.split(list(group.branches), -1)
        no_op = torch.stack([branch.byte().argmax(-1) for branch in branches], -1)
        return torch.where(is_allowed(self.mask, choices, group.branches), choices, no_op)


def stand_ins_for(actor: Actor) -> StandIns | None:
    """None unless the group's inactive agents are dead and still paid, rather than waiting."""
    return StandIns(actor.group) if actor.native.pays_the_dead else None


def spread(value: Tensor, like: Tensor) -> Tensor:
    """Expand `value` along the trailing axes of `like`."""
    return value.reshape(value.shape + (1,) * (like.ndim - value.ndim)).expand(like.shape)


def _all_of(*flags: Tensor | None) -> Tensor | None:
    given = [flag for flag in flags if flag is not None]
    return reduce(torch.bitwise_and, given) if given else None


def _continues(batch: Batch, keys: Iterable[Key]) -> Tensor:
    """A step continues if its "next" holds what the following step starts from, under every key.

    So rollouts, slices laid end to end and shuffled steps are told apart by their content.
    """
    time = len(batch.batch_size) - 1
    neighbours = batch.batch_size[time] - 1
    ended = batch["next", "done"].reshape(batch.batch_size)
    pairs = [(batch.get(next_key(key)), batch.get(key)) for key in keys]
    episode_ids = batch.get(("collector", "traj_ids"))
    if episode_ids is not None:
        episode_ids = moved(episode_ids, ended.device)  # TorchRL may leave them on the CPU.
        pairs.append((episode_ids, episode_ids))
    linked = ~ended[..., :-1]
    for reached, start in pairs:
        if isinstance(reached, Tensor) and isinstance(start, Tensor):
            left = reached.narrow(time, 0, neighbours)
            right = start.narrow(time, 1, neighbours)
            same = (left == right) | (left.isnan() & right.isnan())
            linked = linked & same.unsqueeze(-1).flatten(time + 1).all(-1)
    return torch.cat([linked, torch.zeros_like(ended[..., :1])], -1)
