"""Carries a recurrent policy's memory from step to step, in an env that knows nothing of it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Unbounded
from torchrl.envs import EnvBase, ParallelEnv

from torchspecs.errors import SetupError, unknown_name
from torchspecs.masks.rules import Rules
from torchspecs.networks.mlp import DEFAULT_HIDDEN
from torchspecs.networks.recurrent import CELLS, RecurrentNetwork
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import PolicyBase
from torchspecs.policy.group_net import Nets
from torchspecs.spec.batch import as_path
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.internals.memory import zero_on_reset
from torchspecs.torchrl.spec import spec_of

CARRY = "recurrent_carry"


class CarryingPolicy(PolicyBase):
    """Adds `recurrent=` to a policy.

    TorchRL hands on an entry of "next" only if the env has a spec for it, but any entry of the
    root. So the new state is also written at the root, and the following step takes it from there.
    """

    def __init__(
        self,
        env: EnvBase | Spec,
        net: Nets,
        mask_hook: Rules,
        output: str,
        cell: str | None,
        *,
        validate: bool,
    ) -> None:
        spec = spec_of(env)
        if cell is not None:
            net = _recurrent_networks(spec, net, cell, output)
        if cell is not None and isinstance(env, ParallelEnv):
            raise SetupError(
                "a ParallelEnv passes on only what its specs list, so it would lose the policy's"
                " memory. Wrap it first: env = ts.with_mask(env)."
            )
        super().__init__(spec, net, mask_hook, output, validate=validate)
        for actor in self._actors.values():
            if carried := _carried(actor):
                spec = _with_states(spec, carried)
        for actor in self._actors.values():
            actor.spec = spec

    def _set_actors(self, actors: Iterable[Actor]) -> None:
        super()._set_actors(actors)
        for actor in self._actors.values():
            if net := _carried(actor):
                self.in_keys = [*self.in_keys, actor.group.key(CARRY)]
                self.out_keys = [*self.out_keys, *net.state_keys, actor.group.key(CARRY)]

    def _act(self, actor: Actor, td: TensorDictBase) -> None:
        if (net := _carried(actor)) is None:
            return super()._act(actor, td)
        key, keys = actor.group.key(CARRY), net.state_keys
        written: list[NestedKey] = [("next", *as_path(state)) for state in keys]
        zero_on_reset([key])
        carry = td.get(key, None)
        if carry is None and td.get(keys[0], None) is None:
            shape = (*actor.group.leading_shape(td), len(keys), net.size)
            carry = next(net.parameters()).new_zeros(shape)
        elif td.get(written[0], None) is not None:  # A second call on one state.
            carry = None
        if carry is not None:
            for name, state in zip(keys, carry.split(1, -2), strict=True):
                td.set(name, state.clone())
        super()._act(actor, td)
        td.set(key, torch.cat([td.get(name) for name in written], -2).detach())
        return None


def _carried(actor: Actor) -> RecurrentNetwork | None:
    net = actor.net.net
    return net if isinstance(net, RecurrentNetwork) and not net.needs_transforms else None


def _recurrent_networks(spec: Spec, net: Nets, cell: Any, output: str) -> Nets:
    if (name := str(cell).strip().lower()) not in CELLS:
        raise SetupError(unknown_name("recurrent cell", cell, CELLS))
    if net is not None:
        raise SetupError(
            "`recurrent` picks the default network, and `net` replaces it. Give one. A recurrent"
            " net of your own needs an env with TorchRL's InitTracker and the net's primer."
        )
    groups = spec.groups.items()
    return {key: RecurrentNetwork(spec, g, name, DEFAULT_HIDDEN, output) for key, g in groups}


def _with_states(spec: Spec, net: RecurrentNetwork) -> Spec:
    """`spec` with the net's states, for critics and export."""
    observed = spec.observation_spec.clone()
    carried = spec.state_spec.clone()
    for key in net.state_keys:
        for entries in (observed, carried):
            net.group.add_spec(entries, key, Unbounded((1, net.size)))
    return replace(spec, observation_spec=observed, state_spec=carried)
