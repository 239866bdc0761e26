"""A policy on arrays. Whatever is out of the ordinary goes to the tensordict code."""

import math
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchspecs._compat.torch_modules import Fingerprint, is_unaltered
from torchspecs.envs.arrays import ArrayLayout
from torchspecs.envs.codecs import Arrays
from torchspecs.kernels.branch_arrays import all_true, any_true, branch_arrays
from torchspecs.kernels.dense import DenseNet
from torchspecs.kernels.gumbel import GumbelChooser, gumbel_chooser, gumbel_noise
from torchspecs.masks.constraints import Constraints
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import actors_of, is_greedy
from torchspecs.policy.q_policy import MaskedQPolicy, choose_best
from torchspecs.policy.quick import written_choices
from torchspecs.policy.stochastic import MaskedPolicy, choose_action

_NOISE_PER_DRAW, _COINS_PER_DRAW = 16_384, 16

# Kept apart from the policy: in a copy of it, the arrays would not follow the copied weights.
_dense_nets: WeakKeyDictionary[Actor, tuple[Fingerprint, DenseNet | None]] = WeakKeyDictionary()


def _dense_net(actor: Actor) -> DenseNet | None:
    """Building it anew would take as long as a short batch does."""
    if actor not in _dense_nets or not _dense_nets[actor][0].holds():
        _dense_nets[actor] = Fingerprint(actor.net), actor.net.on_arrays(actor.spec)
    return _dense_nets[actor][1]


class _ArrayActor:
    """`Actor.act` for independent branches, in states that no model has acted on."""

    def __init__(self, actor: Actor, layout: ArrayLayout) -> None:
        self._actor, self._layout, group = actor, layout, actor.group
        self._dense = _dense_net(actor)
        self._leading = (layout.num_envs, *group.agent_shape)
        self._inputs = actor.net.in_keys
        plain_mask = group.stores_indices and group.mask_key in actor.narrowing.env_keys
        rows = math.prod(self._leading)
        self._chooser = gumbel_chooser(group.branches, rows) if plain_mask else None
        self._skips_waiting = actor.net.scores_rows and self._chooser is not None
        self._greedy = is_greedy()
        self._noise = self._noises(greedy=self._greedy)

    def _noises(self, *, greedy: bool) -> Iterator[ndarray | None]:
        size = self._chooser.size if self._chooser else 1
        while True:
            yield from [None] if greedy else gumbel_noise((_NOISE_PER_DRAW // size, size))

    def act(self, state: Arrays) -> None:
        """Write the action, its log-probability and the limits that it met into `state`."""
        actor, layout, group = self._actor, self._layout, self._actor.group
        td: Any = None
        by_row = self._skips_waiting and group.active_key in state
        if actor.hooks or not ((self._dense or by_row) and self._chooser):
            td = layout.tensordict(state)
            constraints = actor.apply_hooks(td, actor.constraints_from_env(td))
            if actor.hooks and constraints.mask is not None:
                state[group.mask_key] = layout.array(constraints.mask)
        if self._dense:
            scores = self._dense.forward([state[key] for key in self._inputs])
        elif by_row:
            scores = self._scores_of_the_active(state)
        else:
            scores = layout.array(actor.net(td, constraints.mask)[0])
        if self._chooser and (
            written := self._quickly(self._chooser, scores, state[group.mask_key])
        ):
            state.update(written)
            return
        if td is None:
            constraints = actor.constraints_from_env(td := layout.tensordict(state))
        constraints = actor.resolve(td, constraints)
        keys = self._slowly(td, layout.tensor(scores.reshape(*self._leading, -1)), constraints)
        state.update({key: layout.array(td.get(key)) for key in (*group.action_keys, *keys)})
        pairs = zip(group.limit_keys, constraints, strict=True)
        state.update({key: layout.array(value) for key, value in pairs if value is not None})

    def _scores_of_the_active(self, state: Arrays) -> ndarray:
        """The others score 0. In a game of turns, they are most of the rows."""
        group = self._actor.group
        acts = state[group.active_key].reshape(self._leading)
        scores = np.zeros((*self._leading, group.spec.mask_size), np.float32)
        if any_true(acts):
            *inputs, mask = (
                torch.from_numpy(state[key][acts]) for key in (*self._inputs, group.mask_key)
            )
            scores[acts] = self._actor.net.on_rows(inputs, mask).float().numpy(force=True)
        return scores

    def _quickly(self, chooser: GumbelChooser, scores: ndarray, mask: ndarray) -> Arrays | None:
        """The entries to write; None if a branch is empty or its scores are not usable."""
        chosen = chooser.choose(scores, mask, next(self._noise))
        return chosen and written_choices(self._actor.group, *chosen, self._leading)

    def _slowly(
        self, td: TensorDictBase, scores: Tensor, constraints: Constraints
    ) -> list[NestedKey]:
        """Write the action into `td`, and return the keys of what else was written."""
        choose_action(self._actor, td, scores, constraints)
        return [self._actor.group.log_prob_key]


class _ArrayQActor(_ArrayActor):
    """The same for a `MaskedQPolicy`."""

    def __init__(self, actor: Actor, layout: ArrayLayout, epsilon: float) -> None:
        super().__init__(actor, layout)
        self._epsilon, group = epsilon, actor.group
        self._keys = [group.key("action_value"), group.key("chosen_action_value")]
        rows = math.prod(self._leading)
        self._coins, self._starts = self._explores(rows), branch_arrays(group.branches, rows).starts

    def _explores(self, rows: int) -> Iterator[ndarray]:
        while True:
            yield from torch.rand(_COINS_PER_DRAW, rows, 1, device="cpu").numpy() < self._epsilon

    def _quickly(self, chooser: GumbelChooser, scores: ndarray, mask: ndarray) -> Arrays | None:
        group, leading = self._actor.group, self._leading
        ranked = scores = scores.reshape(-1, group.spec.mask_size)
        if not self._greedy and any_true(explores := next(self._coins)):
            if not all_true(scores < np.inf):  # The noise would hide NaN and +inf.
                return None
            noise = torch.rand(scores.shape, dtype=torch.float64, device="cpu").numpy()
            ranked = np.where(explores, noise, scores)
        if (choices := chooser.best(ranked, mask)) is None:
            return None
        taken = scores.ravel()[choices + self._starts].reshape(*leading, -1)
        written = group.split_choices(choices, leading)
        written[self._keys[0]] = scores.reshape(*leading, -1)
        written[self._keys[1]] = taken if taken.shape[-1] == 1 else taken.sum(-1, keepdims=True)
        return written

    def _slowly(
        self, td: TensorDictBase, scores: Tensor, constraints: Constraints
    ) -> list[NestedKey]:
        choose_best(self._actor, td, scores, constraints, self._epsilon)
        return self._keys


def _acts_on_arrays(actor: Actor) -> bool:
    # A critic that reads the mask needs the history of a hook's changes to it.
    needs_history = actor.hooks and actor.critic and actor.group.mask_key in actor.critic.in_keys
    return not (actor.has_dependent_branches or actor.net.takes_tensordict or needs_history)


def policy_on_arrays(
    policy: Callable[[TensorDictBase], Any], layout: ArrayLayout
) -> Callable[[Arrays], None]:
    """A function that adds to a state what `policy` would, in the current exploration type.

    Use it without gradients, and only until the weights are replaced or moved.
    """
    if (type(policy) is MaskedPolicy or type(policy) is MaskedQPolicy) and is_unaltered(policy):
        actors = actors_of(policy)
        if policy.env_missions is None and all(map(_acts_on_arrays, actors)):
            on_arrays = [
                _ArrayQActor(actor, layout, policy.epsilon)
                if isinstance(policy, MaskedQPolicy)
                else _ArrayActor(actor, layout)
                for actor in actors
            ]

            def act(state: Arrays) -> None:
                for actor in on_arrays:
                    actor.act(state)

            return act
    return lambda state: state.update(layout.arrays(policy(layout.tensordict(state))))
