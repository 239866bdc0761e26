"""Temporal-difference learning: the target, the loss, and targets for agents that wait or die."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchspecs._compat.torch import is_eager
from torchspecs.algorithms.critics.stand_ins import StandIns
from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.steps import GroupSteps, spread
from torchspecs.errors import SetupError
from torchspecs.kernels.scan import scan_backward
from torchspecs.spec.batch import Batch

DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l1": lambda value, target: (value - target).abs(),
    "l2": lambda value, target: (value - target).square(),
    "smooth_l1": partial(functional.smooth_l1_loss, reduction="none"),
}


def td_target(
    reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float
) -> Tensor:
    """The temporal-difference target (Sutton, 1988), from tensors of one shape.

        y = r + discount V(s')

    V(s') is 0 after a termination, and not after a time limit. Where r is the discounted sum of n
    steps' rewards, `discount` is gamma^n.
    """
    return reward.to(next_value.dtype) + discount * next_value.masked_fill(terminated, 0)


def td_loss(value: Tensor, target: Tensor, weight: Tensor | None, distance: str = "l2") -> Tensor:
    """The loss of deep Q-learning (Mnih et al., 2015), from tensors of one shape.

        L = sum(w distance(Q(s, a), y)) / sum(w)

    `distance` is a name in `DISTANCES`, and a `weight` of None is 1 everywhere.
    """
    return weighted_mean(DISTANCES[distance](value, target), weight)


def weighted_mean(terms: Tensor, weight: Tensor | None) -> Tensor:
    """0 if all the weights are."""
    if weight is None:
        return terms.mean()
    return (terms * weight).sum() / weight.sum().clamp(min=torch.finfo(terms.dtype).tiny)


class TDSettings(NamedTuple):
    """What `train` or `make_loss` decides about a loss.

    Attributes:
        gamma: The discount.
        target_weights: Gives a context in which the loss's networks run on their target weights.
        distance: A name in `DISTANCES`.
        double: Whether the online network picks the next action, in Q-learning.
        checks_order: Whether a batch in which many moves lack the agent's next turn is an error.
        sums_greedy_steps: Whether, where the dead are paid, a target sums rewards for as long as
            the agents act greedily. The sum that a dead team gets is right at once, so it would
            look better than values that rise by one step at a time.
    """

    gamma: float
    target_weights: Callable[[], AbstractContextManager[object]]
    distance: str = "l2"
    double: bool = True
    checks_order: bool = False
    sums_greedy_steps: bool = False


def value_loss(
    batch: Batch, values: Sequence[Tensor], target: Tensor, counted: Tensor | None, distance: str
) -> Figures:
    """The summed "loss" of some estimates of `target`, over the entries that are `counted`.

    With it comes each step's "td_error", `[*batch, 1]`, for a prioritised buffer.
    """
    if counted is not None:
        # Before the distance, whose gradient would carry a NaN through a weight of 0.
        target = torch.where(counted, target, 0)
        values = [torch.where(counted, value, 0) for value in values]
    weight = sample_weights(batch, counted, target)
    loss = reduce(torch.add, [td_loss(value, target, weight, distance) for value in values])

    errors = reduce(torch.maximum, [(value.detach() - target).square() for value in values])
    errors = errors.reshape(*batch.batch_size, -1)
    if counted is None:
        return {"loss": loss, "td_error": errors.mean(-1, keepdim=True)}
    agents = counted.reshape(errors.shape).sum(-1, keepdim=True)
    return {"loss": loss, "td_error": errors.sum(-1, keepdim=True) / agents.clamp(min=1)}


def sample_weights(batch: Batch, counted: Tensor | None, like: Tensor) -> Tensor | None:
    """A prioritised buffer's weights, and 0 for what is not `counted`. None if all are 1."""
    is_observed = ("next", "priority_weight") in batch
    if is_observed or "priority_weight" not in batch:
        return None if counted is None else counted.to(like.dtype)
    weight = spread(batch["priority_weight"].reshape(batch.batch_size), like).to(like.dtype)
    return weight if counted is None else weight * counted


class Outcome(NamedTuple):
    """What the steps led to, for each agent or for a team: `[*batch, *agents]` or `[*batch]`.

    Attributes:
        counted: Whether there is a value to learn.
        acts_next: Whether there is a move to make in the state that was reached.
    """

    reward: Tensor
    next_value: Tensor
    terminated: Tensor
    done: Tensor
    counted: Tensor
    acts_next: Tensor


def agent_targets(
    steps: GroupSteps,
    next_value: Tensor,
    settings: TDSettings,
    greedy_next: Tensor | None = None,
    regret: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """Each agent's target, and whether it counts (None if all do), as `[*batch, *agents]`.

    Args:
        steps: One group's.
        next_value: Each agent's value in the state that was reached.
        settings: The loss's.
        greedy_next: With `sums_greedy_steps`, the result of `takes_next`.
        regret: By how much `next_value` exceeds the value of the action that was taken next.
    """
    if steps.acts_next is None:
        discount = steps.discount(settings.gamma, next_value)
        return td_target(steps.reward, next_value, steps.terminated, discount), steps.valued
    outcome = Outcome(
        reward=steps.reward,
        next_value=next_value,
        terminated=steps.terminated,
        done=steps.done,
        counted=steps.filled(steps.valued),
        acts_next=steps.acts_next,
    )
    if steps.stand_ins is None:
        return targets_at_next_turn(steps, outcome, settings)
    sums_on = torch.zeros_like(steps.done) if greedy_next is None else greedy_next
    sums_on = spread(sums_on, steps.done)
    target = _targets_with_the_dead(steps, steps.stand_ins, outcome, settings, sums_on, regret)
    return target, steps.valued


def takes_next(steps: GroupSteps, choices: Tensor) -> Tensor:
    """Whether every agent makes these choices in the step after each `[*batch]` one."""
    axes = len(steps.batch.batch_size)
    return (choices == steps.choices.roll(-1, axes - 1)).flatten(axes).all(-1)


def targets_at_next_turn(
    steps: GroupSteps, outcome: Outcome, settings: TDSettings
) -> tuple[Tensor, Tensor]:
    """Where agents wait: a move gets all rewards up to the next turn, and bootstraps from there.

    A move whose sequence ends before that turn has no target, and is not counted.
    """
    moved = outcome.counted
    waits = moved & ~outcome.acts_next & ~outcome.terminated if steps.in_sequences else None
    if waits is not None and _may_have_any(steps, waits):
        outcome = _after_waiting(steps, outcome)
        if settings.checks_order:
            _require_next_turns(steps, outcome)
    discount = steps.discount(settings.gamma, outcome.next_value)
    target = td_target(outcome.reward, outcome.next_value, outcome.terminated, discount)
    return target, moved & (outcome.terminated | outcome.acts_next)


def _may_have_any(steps: GroupSteps, flags: Tensor) -> bool:
    """False only if no flag is set. The work that this saves costs less than a wait."""
    return not steps.may_read or bool(flags.any())


def _after_waiting(steps: GroupSteps, outcome: Outcome) -> Outcome:
    """For each step, the outcome of the last step of its wait, with all the wait's rewards."""
    batch_size = steps.batch.batch_size
    time = len(batch_size) - 1
    length = batch_size[time]
    done = outcome.done | outcome.terminated
    wait_ends = outcome.acts_next | done | ~spread(steps.continues, done)
    position = spread(torch.arange(length, device=done.device).expand(batch_size), done)
    last = torch.where(wait_ends, position, length).flip(time).cummin(time).values.flip(time)
    reward = torch.zeros_like(outcome.reward).scatter_add(time, last, outcome.reward)
    return Outcome(
        reward=reward.gather(time, last),
        next_value=outcome.next_value.gather(time, last),
        terminated=outcome.terminated.gather(time, last),
        done=done.gather(time, last),
        counted=outcome.counted,
        acts_next=outcome.acts_next.gather(time, last),
    )


def _require_next_turns(steps: GroupSteps, waited: Outcome) -> None:
    """Raise if the batch seems shuffled, or most of its moves have no target."""
    moves = waited.counted
    lost = moves & ~waited.terminated & ~waited.acts_next
    ended = steps.batch["next", "done"].reshape(steps.batch.batch_size)
    breaks = ~(steps.continues | ended)[..., :-1]
    is_shuffled = (lost & ~waited.done).any() and 2 * breaks.sum() >= steps.continues.sum()
    if is_shuffled or 2 * lost.sum() > moves.sum():
        raise SetupError(
            f"after {lost.sum()} of this batch's {moves.sum()} moves the agent waits, and its"
            " next turn is not in the batch. A target needs that turn, so pass runs of consecutive"
            " steps, several turns long: whole rollouts, or samples from a buffer with"
            ' sampler=SliceSampler(slice_len=16, traj_key=("collector", "traj_ids"),'
            " strict_length=False). If the agent is dead, not waiting, set its own"
            ' "terminated" flag.'
        )


def _targets_with_the_dead(
    steps: GroupSteps,
    stand_ins: StandIns,
    outcome: Outcome,
    settings: TDSettings,
    sums_on: Tensor,
    regret: Tensor | float,
) -> Tensor:
    """The targets of agents that are paid whether or not they are alive after the step."""
    alive = outcome.acts_next
    if is_eager() and steps.may_read:
        stand_ins.compare(outcome.reward)
    if stand_ins.shares_rewards:
        outcome = outcome._replace(next_value=stand_ins.values(outcome.next_value, alive))
        sums_on = sums_on | ~stand_ins.covered(alive)
        return summed_targets(steps, outcome, settings.gamma, sums_on, regret)
    learned = summed_targets(steps, outcome, settings.gamma, sums_on, regret)
    anyone_is_dead = stand_ins.mean((~alive).float(), torch.ones_like(alive)) > 0
    summed = summed_targets(steps, outcome, settings.gamma, sums_on | anyone_is_dead, regret)
    # A sum is right at once, while learned values lag behind. Unless the dead get the same lag as
    # the living, death looks better for as long as values are rising.
    lag = stand_ins.mean(learned - summed, alive)
    return torch.where(alive, learned, summed + lag)


def summed_targets(
    steps: GroupSteps, outcome: Outcome, gamma: float, sums_on: Tensor, regret: Tensor | float = 0.0
) -> Tensor:
    """Targets that, where `sums_on`, take the next step's target plus `regret` as the next value.

    So they sum discounted rewards up to another step, or to the end of an episode or a sequence.
    """
    discount = steps.discount(gamma, outcome.next_value)
    target = td_target(outcome.reward, outcome.next_value, outcome.terminated, discount)
    sums_on = sums_on & ~outcome.done
    if not (steps.in_sequences and _may_have_any(steps, sums_on)):
        return target
    sums_on = sums_on & spread(steps.continues, sums_on)
    terms = torch.where(sums_on, outcome.reward.to(target.dtype) + discount * regret, target)
    carry = discount * sums_on.to(target.dtype)
    time = len(steps.batch.batch_size) - 1
    return scan_backward(terms.movedim(time, 0), carry.movedim(time, 0)).movedim(0, time)
