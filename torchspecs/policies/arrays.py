"""A policy on arrays. Whatever is out of the ordinary goes to the tensordict code."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from torchspecs._compat.torch_modules import is_unaltered
from torchspecs.distributions.fast.gumbel import gumbel_chooser, gumbel_noise
from torchspecs.envs.arrays import ArrayLayout
from torchspecs.envs.codecs import Arrays
from torchspecs.policies.actor import Actor
from torchspecs.policies.base import actors_of, is_greedy
from torchspecs.policies.quick import written_choices
from torchspecs.policies.stochastic import MaskedPolicy, choose_action

_NOISE_PER_DRAW = 16_384


class _ArrayActor:
    """`Actor.act` for independent branches, in states that no model has acted on."""

    def __init__(self, actor: Actor, layout: ArrayLayout) -> None:
        self._actor, self._layout, group = actor, layout, actor.group
        self._dense = actor.net.on_arrays(actor.env)
        self._leading = (layout.num_envs, *group.agent_shape)
        self._inputs = actor.net.in_keys
        plain_mask = group.stores_indices and group.mask_key in actor.narrowing.env_keys
        rows = math.prod(self._leading)
        self._chooser = gumbel_chooser(group.branches, rows) if plain_mask else None
        self._noise = self._noises(greedy=is_greedy())

    def _noises(self, *, greedy: bool) -> Iterator[np.ndarray | None]:
        size = self._chooser.size if self._chooser else 1
        while True:
            yield from [None] if greedy else gumbel_noise((_NOISE_PER_DRAW // size, size))

    def act(self, state: Arrays) -> None:
        """Write the action, its log-probability and the limits that it met into `state`."""
        actor, layout, group = self._actor, self._layout, self._actor.group
        td: Any = None
        if actor.hooks or not (self._dense and self._chooser):
            td = layout.tensordict(state)
            limits = actor.apply_hooks(td, actor.limits_from_env(td))
            if actor.hooks and limits.mask is not None:
                state[group.mask_key] = layout.array(limits.mask)
        if self._dense:
            scores = self._dense.forward([state[key] for key in self._inputs])
        else:
            scores = layout.array(actor.net(td, limits.mask)[0])
        chooser = self._chooser
        if chosen := chooser and chooser.choose(scores, state[group.mask_key], next(self._noise)):
            state.update(written_choices(group, *chosen, self._leading))
            return
        if td is None:
            limits = actor.limits_from_env(td := layout.tensordict(state))
        limits = actor.resolve(td, limits)
        choose_action(actor, td, layout.tensor(scores.reshape(*self._leading, -1)), limits)
        state.update({k: layout.array(td.get(k)) for k in (*group.action_keys, group.log_prob_key)})
        pairs = zip(group.limit_keys, limits, strict=True)
        state.update({key: layout.array(value) for key, value in pairs if value is not None})


def policy_on_arrays(
    policy: Callable[[TensorDictBase], Any], layout: ArrayLayout
) -> Callable[[Arrays], None]:
    """A function that adds to a state what `policy` would, in the current exploration type.

    Use it without gradients, and only until the weights are replaced or moved.
    """
    if type(policy) is MaskedPolicy and is_unaltered(policy):
        actors = actors_of(policy)
        if not any(actor.has_dependent_branches or actor.net.takes_tensordict for actor in actors):
            on_arrays = [_ArrayActor(actor, layout) for actor in actors]

            def act(state: Arrays) -> None:
                for actor in on_arrays:
                    actor.act(state)

            return act
    return lambda state: state.update(layout.arrays(policy(layout.tensordict(state))))
