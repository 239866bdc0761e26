"""Proximal policy optimisation (Schulman et al., 2017), with the advantages of `returns/`.

Each term of the loss is a function of `[*batch, *agents]` tensors. It gives every move's share, so
the loss is their sum: with the `weight` of `mean_weights`, a mean over the moves that count.
"""

import statistics
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import set_recurrent_mode

from torchspecs._devices import moved
from torchspecs.algorithms.adam import ClippedAdam
from torchspecs.algorithms.base import Algorithm, for_updates
from torchspecs.algorithms.critics.base import StateValue
from torchspecs.algorithms.critics.state_value import default_critic, own_critic
from torchspecs.algorithms.gradient import Backward, Figures, Gradient
from torchspecs.algorithms.minibatches import (
    COUNTED,
    AgentRows,
    Rows,
    row_actor,
    values_around,
    without_following,
)
from torchspecs.algorithms.returns.advantage import AdvantageEstimator, active_agents, agent_flags
from torchspecs.algorithms.returns.pending import PendingMoves
from torchspecs.algorithms.returns.scale import ReturnTracker
from torchspecs.algorithms.taken_names import refuse_taken_names
from torchspecs.masks.legality import check_stored_actions
from torchspecs.masks.rules import Rules
from torchspecs.networks.shaped.places import ByPlace
from torchspecs.policy.actor import Actor
from torchspecs.policy.group_net import Nets
from torchspecs.policy.stochastic_actor import StochasticActor
from torchspecs.spec.batch import Batch, next_key
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.policies.base import actors_of
from torchspecs.torchrl.policies.stochastic import MaskedPolicy
from torchspecs.training.options import Options

_VALUE_COEFF = 0.5
# As in other libraries, so that a `target_kl` carries over.
_KL_MARGIN = 1.5
# Entries of a minibatch, which no observation's name can clash with.
_SCORES = ("learner", "scores")
_ADVANTAGE = ("learner", "advantage")
_VALUE_TARGET = ("learner", "value_target")


def ppo_loss(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantage: Tensor,
    weight: Tensor,
    *,
    clip: float | tuple[float, float],
) -> Tensor:
    """The clipped surrogate objective, negated (Schulman et al., 2017, equation 7).

        -w min(r A, clip(r, 1 - c, 1 + c) A),  where r = pi(a | s) / pi_old(a | s)

    `clip` is c, or one c for each side. A move with a weight of 0 may have any log-probability.
    """
    below, above = clip if isinstance(clip, tuple) else (clip, clip)
    ratio = torch.where(weight > 0, log_prob - old_log_prob, 0).exp()
    clipped = ratio.clamp(1 - below, 1 + above)
    return -weight * torch.minimum(ratio * advantage, clipped * advantage)


def entropy_loss(entropy: Tensor, weight: Tensor) -> Tensor:
    """-w H, which keeps the policy from settling early."""
    return -weight * entropy


def value_loss(value: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """w (V - target)^2."""
    return weight * (value - target).square()


def approximate_kl(log_prob: Tensor, old_log_prob: Tensor, weight: Tensor) -> Tensor:
    """w (r - 1 - log r): an unbiased estimate of KL(pi_old, pi), whose terms are never negative."""
    log_ratio = torch.where(weight > 0, log_prob - old_log_prob, 0)
    return weight * (log_ratio.expm1() - log_ratio)


def mean_weights(counted: Tensor, dtype: torch.dtype) -> Tensor:
    """1 / n for each of the n moves that count, and 0 for the others."""
    flags = counted.to(dtype)
    return flags / flags.sum().clamp(min=1)


def standardised(advantage: Tensor, counted: Tensor) -> Tensor:
    """(A - mean) / deviation, over the moves that count, and 0 elsewhere. One alone stays."""
    count = counted.to(advantage.dtype).sum()
    advantage = torch.where(counted, advantage, 0)
    centred = torch.where(counted, advantage - advantage.sum() / count, 0)
    deviation = (centred.square().sum() / (count - 1)).sqrt()
    return torch.where(count > 1, centred / (deviation + 1e-8), advantage)


def with_checked_actions(group: Group, stored: Batch, counted: Tensor | None) -> Batch:
    """Raise if a move that counts is forbidden by its stored mask, and allow the other moves.

    The loss ignores those, but a log-probability of -inf would make its gradient NaN.
    """
    if group.mask_key not in stored:
        return stored
    mask = stored[group.mask_key].bool()
    forbidden = check_stored_actions(group, mask, group.read_actions(stored).discrete, counted)
    if forbidden is None:
        return stored
    return stored.like({**stored, group.mask_key: mask | forbidden})


class PPO(Algorithm[MaskedPolicy]):
    """One loss and one return scale per group, under one optimiser."""

    @staticmethod
    def build_policy(spec: Spec, net: Nets, mask_hook: Rules, options: Options) -> MaskedPolicy:
        return MaskedPolicy(spec, net, mask_hook=mask_hook)

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> StateValue:
        central = options.central_critic
        if own is None:
            return StateValue(default_critic(actor, options.hidden, central=central))
        normalize = bool(options.normalize)
        return StateValue(own_critic(actor, own, central=central, normalize=normalize))

    def __init__(self, env: EnvBase, policy: MaskedPolicy, options: Options) -> None:
        super().__init__(env, policy, options)
        actors = cast(list[StochasticActor], actors_of(policy))
        refuse_taken_names(actors, off_policy=False)
        # A recurrent net learns from whole sequences, so a minibatch is then a set of envs.
        self._by_sequence = any(actor.memory_keys for actor in actors)
        self.learners = [GroupLearner(actor, options, self._by_sequence) for actor in actors]
        waiting = [actor.group for actor in actors if not actor.native.pays_the_dead]
        self._pending = PendingMoves(waiting)
        # A user's critic may share layers with the policy.
        trained = nn.ModuleList([policy, *(learner.critic for learner in self.learners)])
        # Where rows are interchangeable these get only noise, which Adam would pile up.
        self._by_place = [part.weight for part in trained.modules() if isinstance(part, ByPlace)]
        self.optimizer = torch.optim.Adam(trained.parameters(), 0.0, eps=1e-5, fused=True)

    def update(self, batch: Batch, progress: float) -> dict[str, float]:
        options = self.options
        self._check(batch)
        batch = batch.map(lambda entry: entry.contiguous(), batch.batch_size)
        for learner in self.learners:
            learner.scale_rewards(batch)
        steps, held_moves = self._pending.joined(batch)
        held = steps.batch_size[1] - batch.batch_size[1]
        prepared = []
        for learner in self.learners:
            learner.entropy_coeff.fill_(options.scheduled("entropy", progress))
            prepared.append(learner.prepare(steps, held, held_moves.get(learner.group.name)))

        self.optimizer.param_groups[0]["lr"] = options.scheduled("lr", progress)
        adam = ClippedAdam(self.optimizer, decayed=self._by_place)
        with set_recurrent_mode(self._by_sequence):
            for number, indices in enumerate(self._minibatches(steps, held, held_moves)):
                adam.zero_grad()
                by_group = [backward(indices) for backward in prepared]
                adam.note(by_group)
                # New statistics alone move the policy, which must not stop all learning.
                if number and options.target_kl is not None:
                    divergences = [each["kl"] for each in by_group]
                    if adam.stop_above(_KL_MARGIN * options.target_kl, divergences):
                        break
                adam.step()
        last = adam.finish()
        figures = {"entropy": statistics.fmean(each["entropy"] for each in last)}
        if options.target_kl is not None:
            figures["kl"] = max(each["kl"] for each in last)
        return figures

    def restart(self) -> None:
        self._pending.drop()

    def _minibatches(
        self, steps: Batch, held: int, held_moves: Mapping[str, Tensor]
    ) -> Iterator[Tensor]:
        """Each epoch's frames, or envs, in random sets. A held frame needs a move that is due."""
        envs, length = steps.batch_size
        due = torch.ones(envs, length, dtype=torch.bool, device=steps.device)
        if held:
            moves = [flags.reshape(envs, held, -1) for flags in held_moves.values()]
            due[:, :held] = torch.cat(moves, -1).any(-1)
        indices = (due.any(1) if self._by_sequence else due.flatten()).nonzero().flatten()
        count = round(envs * (length - held) / self.options.minibatch)
        count = min(max(count, 1), len(indices))
        for _ in range(self.options.epochs):
            order = torch.randperm(len(indices), device=indices.device)
            yield from moved(indices[order], self.device).tensor_split(count)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])


class GroupLearner:
    """One group's part of an update: its advantages, and the gradients of its two losses.

    The losses are apart so that a user's net, which runs eagerly, does not slow our critic.
    """

    def __init__(self, actor: StochasticActor, options: Options, by_sequence: bool) -> None:
        self.group = actor.group
        self.critic = cast(StateValue, actor.critic)
        self._device = device = torch.device(options.device)
        self.entropy_coeff = torch.zeros((), device=device)
        self._actor = for_updates(actor, device)
        self._clip = options.clip
        self._by_sequence = by_sequence
        self._returns = ReturnTracker(self.group, self.critic.scale, options.gamma)
        self._estimator = AdvantageEstimator(
            self.group, options.gamma, options.lmbda, pays_the_dead=actor.native.pays_the_dead
        )
        # Picking out the agents that moved would make the host wait for an accelerator.
        may_pick = not by_sequence and device.type == "cpu"
        may_be_inactive = self.group.active_key in actor.spec.observation_spec.keys(True, True)
        self._picks_moves = may_pick and may_be_inactive
        self._row_actor = row_actor(actor) if self._picks_moves else None
        # A table of all combinations is summed in chunks, and a graph would hold it whole.
        has_table = actor.has_dependent_branches and not actor.dependent
        may_record = device.type == "cpu" and not has_table
        self._policy_gradient = Gradient(
            self._policy_loss, [actor.net], may_record=may_record and not by_sequence
        )
        # For a net that must run eagerly: the same loss, from its scores on.
        self._scores_gradient = Gradient(self._policy_loss, [], may_record=may_record)
        self._value_gradient = Gradient(self._value_loss, [self.critic.net])

    def scale_rewards(self, batch: Batch) -> None:
        """Replace the group's rewards, so that their unit does not matter."""
        self._returns.update(batch)
        batch[next_key(self.group.key("reward"))] = self._returns.scaled(batch.following())

    def prepare(self, steps: Batch, held: int, held_moves: Tensor | None) -> Backward:
        """Find the advantages and the value targets. The result takes frames, or envs.

        Of the first `held` steps, only the `held_moves` count. What needs a look at the values is
        done on the host, before `steps` go to the learner's device.
        """
        group = self.group
        estimator = self._estimator
        estimator.compare_rewards(steps)
        due = torch.ones(group.leading_shape(steps), dtype=torch.bool, device=steps.device)
        due[:, :held] = False if held_moves is None else held_moves
        active = active_agents(group, steps)
        checked = with_checked_actions(group, steps, due if active is None else due & active)
        is_opened = checked is not steps

        steps = self._on_device(steps)
        due = moved(due, self._device)
        following = steps.following()
        valued = estimator.valued_agents(steps)
        valued_next = estimator.valued_agents(following) | agent_flags(group, following, "done")
        value, next_value = values_around(self.critic.net, group, steps, valued, valued_next)
        advantage, value_target, credited = estimator.advantages(steps, value, next_value)

        counted = due if credited is None else due & credited
        stored = without_following(steps, map(next_key, self._actor.memory_keys))
        moves = stored.copy()
        if is_opened:
            moves[group.mask_key] = moved(checked[group.mask_key], self._device)
        moves[_ADVANTAGE] = advantage
        moves[COUNTED] = counted
        states = stored.copy()
        states[_VALUE_TARGET] = value_target
        # The advantages of the living bootstrap from the values of the dead.
        states[COUNTED] = due if estimator.pays_the_dead else counted
        picks_states = self._picks_moves and self.critic.net.scores_rows
        return self._backward_on(moves, states, picks_states=picks_states)

    def _on_device(self, steps: Batch) -> Batch:
        """Less the text that nothing reads: to pick its rows, the host would wait for indices."""
        if self._device.type != "cpu" and not self._actor.dependent:
            read = {*self._actor.net.in_keys, *self.critic.in_keys}
            read |= set(map(next_key, read))
            steps = steps.select(k for k in steps if isinstance(steps[k], Tensor) or k in read)
        return steps.to(self._device)

    def _backward_on(self, moves: Batch, states: Batch, *, picks_states: bool) -> Backward:
        for gradient in (self._policy_gradient, self._scores_gradient, self._value_gradient):
            gradient.refresh()
        move_rows = self._rows(moves, self._scores_gradient, by_agent=self._row_actor is not None)
        state_rows = self._rows(states, self._value_gradient, by_agent=picks_states)
        value_backward = self._value_gradient.on_rows_of(state_rows.batch)
        policy_backward = self._policy_gradient.on_rows_of(move_rows.batch)
        if self._scores_gradient.is_recorded and not self._policy_gradient.is_recorded:
            policy_backward = partial(self._backward_through_scores, move_rows.batch)

        def backward(indices: Tensor) -> Figures:
            value_backward(state_rows.indices(indices))
            return policy_backward(move_rows.indices(indices))

        return backward

    def _rows(self, steps: Batch, gradient: Gradient, *, by_agent: bool) -> Rows:
        if self._by_sequence:
            return Rows(steps)
        frames = steps.reshape(steps.numel())
        if by_agent:
            return AgentRows(self.group, frames, pads=gradient.is_recorded)
        return Rows(frames)

    def _backward_through_scores(self, moves: Batch, rows: Tensor) -> Figures:
        minibatch = moves.rows(rows)
        with torch.enable_grad():
            minibatch[_SCORES] = (self._row_actor or self._actor).scores_again(minibatch)
        return self._scores_gradient.backward(minibatch)

    def _policy_loss(self, moves: Batch) -> tuple[Tensor, Figures]:
        actor = self._row_actor or self._actor
        distribution = actor.distribution(moves, moves.get(_SCORES))
        log_prob = distribution.flat_log_prob(actor.group.read_actions(moves))
        old_log_prob = moves[actor.group.log_prob_key]
        advantage = standardised(moves[_ADVANTAGE], moves[COUNTED])
        weight = mean_weights(moves[COUNTED], advantage.dtype)
        objective = ppo_loss(log_prob, old_log_prob, advantage, weight, clip=self._clip).sum()
        bonus = entropy_loss(distribution.entropy(), weight).sum()
        kl = approximate_kl(log_prob.detach(), old_log_prob, weight).sum()
        return objective + self.entropy_coeff * bonus, {"entropy": -bonus, "kl": kl}

    def _value_loss(self, states: Batch) -> tuple[Tensor, Figures]:
        target = states[_VALUE_TARGET]
        weight = mean_weights(states[COUNTED], target.dtype)
        return _VALUE_COEFF * value_loss(self.critic.net(states), target, weight).sum(), {}
