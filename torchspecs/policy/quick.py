"""`Actor.act` in its most common case, where torch's calls would take most of the time."""

import math
from weakref import WeakKeyDictionary, proxy

import torch
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchspecs._compat.torch import is_plain_cpu
from torchspecs._compat.torch_modules import Fingerprint
from torchspecs.kernels.gumbel import gumbel_chooser, gumbel_noise
from torchspecs.masks.history import history_keys
from torchspecs.policy.actor import Actor
from torchspecs.spec.groups import Group


def written_choices(
    group: Group, choices: ndarray, log_prob: ndarray, leading: tuple[int, ...]
) -> dict[NestedKey, ndarray]:
    """The entries for flat choices and their log-probabilities."""
    entries = group.split_choices(choices, leading)
    entries[group.log_prob_key] = log_prob.reshape(leading)
    return entries


class QuickActor:
    """For an MLP, a few discrete choices on the CPU, and the env's mask as the only limit."""

    def __init__(self, actor: Actor) -> None:
        self._actor, group = proxy(actor), actor.group
        only_env_mask = group.mask_key in actor.narrowing.env_keys and not actor.recorded_keys
        self._applies = group.stores_indices and only_env_mask and not actor.net.takes_tensordict
        # What a `MaskHook` leaves behind.
        self._hooked = "next", history_keys(group.mask_key)[1], group.joint_key
        self._fingerprint: Fingerprint | None = None

    def _look_at_the_net(self) -> None:
        actor: Actor = self._actor
        self._dense, self._fingerprint = actor.net.on_arrays(actor.spec), Fingerprint(actor.net)
        keys = actor.net.in_keys if self._dense else []
        specs = {key: actor.spec.observation(key, actor.group) for key in keys}
        self._forms = {key: (tuple(spec.shape), spec.dtype) for key, spec in specs.items()}
        self._forms[actor.group.mask_key] = (actor.group.spec.mask_size,), torch.bool

    def act(self, td: TensorDictBase, *, greedy: bool) -> bool:
        """Write an action and its log-probability; False if `Actor.act` has to."""
        group = self._actor.group
        if not (self._applies and is_plain_cpu(td.get(group.mask_key, None))):
            return False
        leading = group.leading_shape(td)
        chooser = gumbel_chooser(group.branches, math.prod(leading))
        if chooser is None or any(td.get(key, None) is not None for key in self._hooked):
            return False
        if not (self._fingerprint and self._fingerprint.holds()):
            self._look_at_the_net()
        if self._dense is None:
            return False
        arrays = []
        for key, (shape, dtype) in self._forms.items():
            value = td.get(key, None)
            if type(value) is not Tensor or value.shape != leading + shape or value.dtype != dtype:
                return False
            arrays.append(value.numpy(force=True))
        mask, noise = arrays.pop(), None if greedy else gumbel_noise((chooser.size,))
        if (chosen := chooser.choose(self._dense.forward(arrays), mask, noise)) is None:
            return False
        for key, array in written_choices(group, *chosen, leading).items():
            td.set(key, torch.from_numpy(array))
        return True


# Kept apart from the policy: in a copy of it, the arrays would not follow the copied weights.
_quick_actors: WeakKeyDictionary[Actor, QuickActor] = WeakKeyDictionary()


def quick_actor(actor: Actor) -> QuickActor:
    """The actor's `QuickActor`, made on first use."""
    return _quick_actors.get(actor) or _quick_actors.setdefault(actor, QuickActor(actor))
