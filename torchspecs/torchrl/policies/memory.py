"""Carries the memory of `recurrent=` through TorchRL's loops, in an env that has no spec for it.

TorchRL hands on an entry of "next" only if the env has a spec for it, but any entry of the root.
So the new memory is also written at the root, as the carry, and the next step takes it from there.
`with_mask` clears it when an episode ends. Any other env must mark its first states by "is_init".
A policy may run in any env, so it checks at each step that one of these holds.
"""

import torch

from torchspecs._compat.torch import is_eager
from torchspecs.errors import SetupError
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import Batch, next_key
from torchspecs.torchrl.masking.transform import CARRY, UNSEEN


def unpack_carry(actor: Actor, state: Batch) -> None:
    """Give `state` the memory that the step before has left in it."""
    carry = state.get(actor.group.key(CARRY))
    keys = actor.memory_keys
    is_second_call = keys[0] in state and next_key(keys[0]) in state
    if carry is None or is_second_call:
        return
    if _may_hide_a_reset(actor, state):
        raise SetupError(
            "this env does not tell a policy when an episode starts, so a memory would last into"
            " the next one. Wrap it first: env = ts.with_mask(env). Or add TorchRL's InitTracker."
        )
    for key, part in zip(keys, carry.split(1, -2), strict=True):
        state[key] = part.clone()


def _may_hide_a_reset(actor: Actor, state: Batch) -> bool:
    """Whether an env has made `state` that neither clears the carry nor marks its first states."""
    unseen = state.get(actor.group.key(UNSEEN))
    is_from_an_env = "done" in state or actor.group.key("done") in state
    if unseen is None or "is_init" in state or not is_from_an_env:
        return False
    may_wait = is_eager() and (actor.validate or unseen.is_cpu)
    return may_wait and bool(unseen.all())  # A batch of envs may skip some in a step.


def pack_carry(actor: Actor, acted: Batch) -> None:
    """Put the new memory where TorchRL hands it on. Replayed sequences may give none."""
    keys = [next_key(key) for key in actor.memory_keys]
    if all(key in acted for key in keys):
        carry = torch.cat([acted[key] for key in keys], -2).detach()
        acted[actor.group.key(CARRY)] = carry
        acted[actor.group.key(UNSEEN)] = carry.new_ones(*carry.shape[:-2], 1, dtype=torch.bool)
