"""A PPO loss's gradient on the minibatches of one batch: by autograd, or written out by hand."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchspecs.algorithms.critics.shaped import ShapedCritic
from torchspecs.algorithms.critics.stand_ins import pays_the_dead
from torchspecs.algorithms.critics.state_value import DefaultCritic
from torchspecs.algorithms.returns.advantage import agent_flags, by_agent
from torchspecs.distributions.arguments import upcast
from torchspecs.kernels.dense import DenseNet
from torchspecs.kernels.scored import ScoredChoices
from torchspecs.policy.action_distribution import ActionDistribution
from torchspecs.policy.base import actor_of
from torchspecs.torchrl.losses.ppo import GroupPPOLoss

# The critic scores a batch in pieces of this size, which stay in the cache.
_FRAMES_PER_PASS = 1024


class PlainPPO:
    """TorchRL's loss on an `[envs, time]` batch. It takes any policy, on any device.

    A minibatch is a set of frames, or with `by_sequence` of envs.

    Attributes:
        steady_parameters: Those that every minibatch trains; none if that is not known.
    """

    steady_parameters: Sequence[nn.Parameter] = ()

    def __init__(
        self, loss: GroupPPOLoss, batch: TensorDictBase, by_sequence: bool = False
    ) -> None:
        self.loss = loss
        batch = self._with_advantages(batch.copy()).exclude("next", "collector")
        self.rows = batch if by_sequence else batch.reshape(-1)

    def _with_advantages(self, batch: TensorDictBase) -> TensorDictBase:
        return self.loss.value_estimator(batch)

    def backward(self, indices: Tensor) -> dict[str, Any]:
        """Add a minibatch's gradient to each `grad`; return the loss's terms and the entropy."""
        result = self.loss(self.rows[indices])
        terms = {name: value for name, value in result.items() if name.startswith("loss_")}
        torch.stack(list(terms.values())).sum().backward()
        return {name: result.get(name).detach() for name in [*terms, "entropy"]}

    @torch.no_grad()
    def kl(self, indices: Tensor) -> float:
        """How far the policy has moved on the minibatch of the last `backward`."""
        policy, rows = self.loss.actor_network, self.rows[indices]
        group, dist = actor_of(policy).group, policy.get_dist(rows)
        taken = rows if isinstance(dist, ActionDistribution) else rows.get(group.action_keys[0])
        log_ratio = dist.log_prob(taken) - rows.get(group.log_prob_key)
        counted = rows.get(group.key("credited"), None)
        return _kl(
            (log_ratio if counted is None else log_ratio[counted]).double().numpy(force=True)
        )


def _kl(log_ratio: ndarray) -> float:
    """An unbiased estimate of the KL divergence whose terms are never negative."""
    return float((np.expm1(log_ratio) - log_ratio).sum()) / max(log_ratio.size, 1)


class _Autograd:
    """Any net, as a function from a tensordict of frames to `[frames, *agents, outputs]`."""

    def __init__(self, net: Callable[[TensorDictBase], Tensor], frames: TensorDictBase) -> None:
        self._net, self._frames = net, frames

    def forward(self, frames: ndarray, rows: ndarray, kept: ndarray | None) -> ndarray:
        output = upcast(self._net(self._frames[torch.from_numpy(frames)])).flatten(0, -2)
        self._output = output if kept is None else output[torch.from_numpy(kept)]
        return self._output.numpy(force=True)

    def backward(self, gradient: ndarray) -> None:
        if self._output.requires_grad:
            self._output.backward(torch.from_numpy(gradient).to(self._output.dtype))


class _ByRow(_Autograd):
    """A net that sees each agent alone, and so runs only on the rows that count."""

    def __init__(self, net: Callable[[list[Tensor]], Tensor], inputs: Sequence[ndarray]) -> None:
        self._on_rows, self._inputs = net, inputs

    def forward(self, frames: ndarray, rows: ndarray, kept: ndarray | None) -> ndarray:
        inputs = [torch.from_numpy(each.take(rows, 0)) for each in self._inputs]
        self._output = upcast(self._on_rows(inputs))
        return self._output.numpy(force=True)


class _ByAgent:
    """The same for an MLP, without autograd."""

    def __init__(self, net: DenseNet, inputs: Sequence[ndarray]) -> None:
        self._net, self._inputs, self.backward = net, inputs, net.backward

    def forward(self, frames: ndarray, rows: ndarray, kept: ndarray | None) -> ndarray:
        return self._net.forward([each.take(rows, 0) for each in self._inputs], learning=True)


class _ByFrame:
    """An MLP that sees a frame's agents together, and gives each of them one value."""

    def __init__(self, net: DenseNet, inputs: Sequence[ndarray]) -> None:
        self._net, self._inputs = net, inputs

    def forward(self, frames: ndarray, rows: ndarray, kept: ndarray | None) -> ndarray:
        inputs = [each.take(frames, 0) for each in self._inputs]
        output, self._kept = self._net.forward(inputs, learning=True).reshape(-1, 1), kept
        return output if kept is None else output[kept]

    def backward(self, gradient: ndarray) -> None:
        if self._kept is not None:
            gradient, given = np.zeros((len(self._kept), 1), gradient.dtype), gradient
            gradient[self._kept] = given
        self._net.backward(gradient)


class FusedPPO(PlainPPO):
    """The same loss for independent discrete branches, in NumPy, on the moves that count.

    It takes the loss as `train` sets it up: standardised advantages, a squared error for the
    critic, and means. A minibatch with a fault in it goes to the plain loss, which names it.
    """

    _log_ratio: Any

    def __init__(self, loss: GroupPPOLoss, batch: TensorDictBase) -> None:
        actor = actor_of(loss.actor_network)
        self._group = group = actor.group
        self._agents = math.prod(group.agent_shape)
        self._ratio_range = 1 - float(loss.clip_epsilon), 1 + float(loss.clip_epsilon)
        self._entropy_coeff = float(loss.entropy_coeff)
        self._critic_coeff = float(loss.critic_coeff)
        critic = loss.critic_network
        self._dense_critic = critic.on_arrays() if isinstance(critic, DefaultCritic) else None
        super().__init__(loss, batch)
        rows = self.rows
        dense, counted = actor.net.on_arrays(actor.spec), rows.get(group.key("credited"), None)
        if dense:
            dense.expect_few_shapes(counted is None)
            self._actor: Any = _ByAgent(dense, self._by_agent(rows, actor.net.in_keys))
        elif counted is not None and actor.net.scores_rows:
            inputs = self._by_agent(rows, [*actor.net.in_keys, group.mask_key])
            self._actor = _ByRow(lambda some: actor.net.on_rows(some[:-1], some[-1]), inputs)
        else:
            self._actor = _Autograd(lambda td: actor.net(td, td.get(group.mask_key))[0], rows)
        self._pays_the_dead = pays_the_dead(actor)
        self._critic = self._critic_on(rows, few_shapes=counted is None or self._pays_the_dead)
        if dense and self._dense_critic:
            trained = (*actor.net.parameters(), *critic.parameters())
            self.steady_parameters = [weight for weight in trained if weight.requires_grad]
        names = ("action_mask", "action_log_prob", "advantage", "value_target")
        self._mask, *columns = self._by_agent(rows, map(group.key, names))
        self._old_log_prob, self._advantage, self._target = (each.ravel() for each in columns)
        self._choices = group.read_actions(rows).discrete.reshape(len(self._mask), -1).numpy()
        self._counted = None if counted is None else counted.reshape(-1).numpy()

    @staticmethod
    def fits(loss: GroupPPOLoss) -> bool:
        """Whether the loss is on the CPU, for independent discrete branches and no memory."""
        actor = actor_of(loss.actor_network)
        on_cpu = all(parameter.is_cpu for parameter in loss.parameters())
        independent = actor.group.spec.is_discrete and not actor.has_dependent_branches
        return on_cpu and independent and not actor.memory_keys

    def _by_agent(self, frames: TensorDictBase, keys: Iterable[NestedKey]) -> list[ndarray]:
        axes = len(self._group.agent_shape)
        return [frames.get(key).flatten(0, axes).numpy(force=True) for key in keys]

    def _critic_on(self, frames: TensorDictBase, *, few_shapes: bool) -> Any:
        critic, key = self.loss.critic_network, self._group.key("state_value")
        if not few_shapes and isinstance(critic, ShapedCritic) and critic.scores_rows:
            return _ByRow(critic.on_rows, self._by_agent(frames, critic.in_keys))
        if (dense := self._dense_critic) is None:
            return _Autograd(lambda td: critic(td).get(key), frames)
        dense.expect_few_shapes(few_shapes)
        if not critic.is_central:
            return _ByAgent(dense, self._by_agent(frames, critic.in_keys))
        return _ByFrame(dense, [frames.get(key).numpy(force=True) for key in critic.in_keys])

    def _rows_of(self, frames: ndarray, counted: ndarray | None) -> tuple[ndarray, ndarray | None]:
        """The counted rows of these frames, and which of all their rows those are."""
        rows, agents = frames, self._agents
        if agents > 1:
            rows = np.add.outer(frames * agents, np.arange(agents)).ravel()
        kept = None if counted is None else counted[rows]
        return rows if kept is None else rows[kept], kept

    @torch.no_grad()
    def _values(self, td: TensorDictBase, needed: Tensor | None) -> Tensor:
        critic = self._critic_on(td.reshape(-1), few_shapes=needed is None)
        values = np.zeros(td.numel() * self._agents, np.float32)
        wanted, counted = np.arange(td.numel()), None
        if needed is not None:
            counted = needed.reshape(-1).numpy()
            wanted = wanted[counted.reshape(len(wanted), -1).any(1)]
        for start in range(0, len(wanted), _FRAMES_PER_PASS):
            frames = wanted[start : start + _FRAMES_PER_PASS]
            rows, kept = self._rows_of(frames, counted)
            values[rows] = critic.forward(frames, rows, kept)[:, 0]
        return torch.from_numpy(values).reshape(self._group.leading_shape(td))

    def _with_advantages(self, batch: TensorDictBase) -> TensorDictBase:
        group, following = self._group, batch.get("next")
        acts = self.loss.value_estimator.valued_agents(batch)
        acts_next = self.loss.value_estimator.valued_agents(following)
        value = self._values(batch, acts)
        # Most next states are the following step's own, whose value is known by now.
        known = by_agent(group, batch, _repeats(batch, self.loss.critic_network.in_keys))
        known = known if acts is None else known & acts.roll(-1, 1)
        needed = ~known
        if acts_next is not None:
            needed &= acts_next | agent_flags(group, following, "done")
        next_value = torch.where(known, value.roll(-1, 1), self._values(following, needed))
        return self.loss.value_estimator.from_values(batch, value, next_value)

    @np.errstate(all="ignore")
    def backward(self, indices: Tensor) -> dict[str, Any]:
        frames, self._log_ratio = indices.numpy(), None
        rows, kept = self._rows_of(frames, self._counted)
        if not len(rows):
            return super().backward(indices)
        logits = self._actor.forward(frames, rows, kept)
        stored = self._mask.take(rows, 0), self._choices.take(rows, 0)
        scored = ScoredChoices.attempt(logits, *stored, self._group.branches)
        if scored is None:
            return super().backward(indices)
        count, advantage = len(rows), self._advantage[rows]
        if count > 1:
            advantage = advantage - advantage.sum() / count
            advantage /= math.sqrt(np.square(advantage).sum() / (count - 1)) + 1e-8
        self._log_ratio = scored.log_prob - self._old_log_prob[rows]
        ratio = np.exp(self._log_ratio)
        gain, capped = ratio * advantage, ratio.clip(*self._ratio_range) * advantage
        # Where the clipped gain is the lower one, it is flat.
        of_log_prob = np.where(capped < gain, 0, gain * (-1 / count))
        of_entropy = np.full_like(of_log_prob, -self._entropy_coeff / count)
        self._actor.backward(scored.gradient(of_log_prob, of_entropy))
        if self._pays_the_dead:  # The critic learns their values too.
            rows, kept = self._rows_of(frames, None)
        error = self._critic.forward(frames, rows, kept)[:, 0] - self._target[rows]
        self._critic.backward(error[:, None] * (2 * self._critic_coeff / len(rows)))
        entropy = scored.entropy.sum() / count
        return {
            "loss_objective": -np.minimum(gain, capped).sum() / count,
            "loss_entropy": -self._entropy_coeff * entropy,
            "loss_critic": self._critic_coeff * np.square(error).sum() / len(rows),
            "entropy": entropy,
        }

    def kl(self, indices: Tensor) -> float:
        return super().kl(indices) if self._log_ratio is None else _kl(self._log_ratio)


def _repeats(batch: TensorDictBase, keys: Iterable[NestedKey]) -> Tensor:
    """Where these entries of "next" equal those of the step after, as `[envs, time]`."""
    same = np.ones(batch.shape, bool)
    same[:, -1] = False
    for key in keys:
        now, then = (td.get(key).numpy(force=True) for td in (batch, batch.get("next")))
        equal = now[:, 1:] == then[:, :-1]
        same[:, :-1] &= equal.all(tuple(range(2, equal.ndim)))
    return torch.from_numpy(same)
