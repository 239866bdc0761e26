"""The transform that renames and prepares the selected observations."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchspecs.envs.arrays import ArrayEnv, ArrayLayer
from torchspecs.envs.codecs import Arrays, as_array
from torchspecs.errors import SetupError
from torchspecs.masks.rules import Dependent, Rule
from torchspecs.observations.feed import Feed, Read
from torchspecs.observations.names import Route
from torchspecs.observations.selection import SelectedObservations, Selection, dotted, raw_key
from torchspecs.spec.batch import as_key
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec, mask_info
from torchspecs.torchrl.masking.transform import ResettingTransform, state_keys

_STACKED = "observation", "stacked"


class SelectionTransform(ResettingTransform):
    """Writes each selected observation under its name, and marks the selection on the spec."""

    def __init__(
        self, env: EnvBase, vectors: list[Route], feeds: list[Feed], selection: Selection
    ) -> None:
        super().__init__(env)
        self._selection, self._feeds = selection, feeds
        fed = [feed.route for feed in feeds]
        self._copies = [r for r in vectors if r.source not in r.targets and r not in fed]
        self._prepared = [key for route in fed for key in route.targets]
        state = set(env.full_state_spec.keys(True, True))
        if clash := next((key for key in self._prepared if key in state), None):
            kind, change = ("image", "resized") if clash in selection.images else _STACKED
            raise SetupError(
                f"the env reads the {kind} {dotted(clash)!r} back as its state, so it cannot"
                f" be {change} in place. Select a copy, made with RenameTransform."
            )
        replaced = [r for r in (*self._copies, *fed) if r.owner and r.source not in state]
        self._dropped = [route.source for route in replaced]
        # Where each of those is found afterwards. A raw frame may be large: it is kept only for the
        # rules that get the outer tensordict: Dependent ones, and those of a stateless env.
        self._old_names = {r.source: next(iter(r.targets)) for r in replaced if r in self._copies}
        raw = {r.source: raw_key(r.source) for r in replaced if r in fed}
        has_dependent = any(mask_info(env).dependent.values())
        # `state_keys` comes last: on a batched env it may have to build a worker's env.
        keeps_raw = raw and (has_dependent or not env.batch_locked or state_keys(env))
        self._raw: dict[NestedKey, NestedKey] = raw if keeps_raw else {}
        if taken := set(self._raw.values()).intersection(env.observation_spec.keys(True, True)):
            raise SetupError(
                f"the env has an observation {dotted(taken.pop())!r}, and that name is needed to"
                " keep another one as it was, for the rules. Rename it."
            )
        self._old_names |= self._raw

    def layer_on(self, inner: ArrayEnv) -> ArrayEnv:
        return _SelectionArrays(inner, self) if self._copies or self._feeds else inner

    def clone(self) -> "SelectionTransform":
        copied: SelectionTransform = super().clone()
        copied._feeds = [feed.blank() for feed in self._feeds]
        return copied

    def _copied(self, read: Callable[[NestedKey], Any], batch_dims: int) -> dict[NestedKey, Any]:
        """The raw frames and the renamed vectors under their new keys, as tensors or as specs."""
        new = {kept: read(source) for source, kept in self._raw.items()}
        for source, owner, targets in self._copies:
            for key, group in targets.items():
                value = read(source)
                new[key] = value if owner else _shared(value, batch_dims, group.agent_shape)
        return new

    def _stacks(self, read: Read, batch: tuple[int, ...], envs: Any, *, reset: bool) -> Arrays:
        """Advance the stacks of `envs`, by flat index; None means all."""
        envs = np.arange(math.prod(batch)) if envs is None else np.array(envs, int)
        stacks = Arrays()
        for feed in self._feeds:
            if reset:
                feed.follow(self.container)
            stacks |= feed.advance(read, batch, envs, reset=reset)
        return stacks

    def written(self, td: TensorDictBase, marks: Any, *, reset: bool) -> TensorDictBase:
        """`td` with the selection. `marks` says which envs have moved; None means all."""
        new, envs = self._copied(td.get, td.ndim), None
        if self._feeds and marks is not None:
            envs = np.flatnonzero(marks.numpy(force=True).reshape(td.numel(), -1).any(-1))
        stacks = self._stacks(partial(td.get, default=None), td.batch_size, envs, reset=reset)
        for feed in self._feeds:
            for key in feed.route.targets:
                new[key] = torch.from_numpy(stacks[key]).to(td.device, feed.spec.dtype)
        if not new:
            return td
        # A new tensordict: the env below may keep the one that it returned.
        written = _without(td, self._dropped)
        for key, value in new.items():
            written.set(key, value)
        return written

    def written_arrays(self, arrays: Arrays, count: int, envs: Any, *, reset: bool) -> Arrays:
        """`written`, on the arrays of `count` envs, of which `envs` have moved."""
        copies = self._copied(lambda key: torch.as_tensor(arrays[key]), 1)
        kept = {key: value for key, value in arrays.items() if key not in self._dropped}
        kept |= {key: as_array(value) for key, value in copies.items()}
        return kept | self._stacks(arrays.get, (count,), envs, reset=reset)

    def with_old_vectors(self, td: TensorDictBase) -> TensorDictBase:
        """A shallow copy that has each vector under its old name, and of a stack the newest."""
        restored = _with_old_names(td, self._old_names, ())
        for source, owner, targets in (feed.route for feed in self._feeds):
            if owner and (key := next(iter(targets))) in self._selection.stackings:
                restored.set(source, td.get(key).select(len(owner.leading_shape(td)), -1))
        return restored

    def after_reset(self, td: TensorDictBase, marks: Any) -> TensorDictBase:
        return self.written(td, marks, reset=True)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.written(next_tensordict, tensordict.get("_step", None), reset=False)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        # The env below must not take a resized image or a stack for its own.
        return _with_old_names(tensordict, self._old_names, self._prepared)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        spec, batch = observation_spec, observation_spec.shape
        new = self._copied(lambda key: spec[key].clone(), len(batch))
        for feed in self._feeds:
            one = feed.spec.to(spec.device) if spec.device else feed.spec
            for key, group in feed.route.targets.items():
                new[key] = one.expand(*batch, *group.agent_shape, *one.shape).clone()
        for route in (*self._copies, *(feed.route for feed in self._feeds)):
            for group in route.targets.values():
                if group.prefix and as_key(group.prefix) not in spec.keys(True):
                    spec[group.prefix] = Composite(shape=(*batch, *group.agent_shape))
        for key in self._dropped:
            del spec[key]
        for key, leaf in new.items():
            spec[key] = leaf
        return SelectedObservations.of(spec, self._selection)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        if not isinstance(action_spec, MaskedActionSpec) or not self._old_names:
            return action_spec
        rules: dict[str, list[Rule]] = {
            name: [Dependent(_UnderOldNames(rule, self._old_names)) for rule in some]
            for name, some in action_spec.extra.dependent.items()
        }
        return MaskedActionSpec.of(action_spec, action_spec.extra._replace(dependent=rules))


class _SelectionArrays(ArrayLayer):
    def __init__(self, inner: ArrayEnv, transform: SelectionTransform) -> None:
        super().__init__(inner)
        self._transform = transform

    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        arrays = self.inner.reset(envs, **kwargs)
        return self._transform.written_arrays(arrays, self.layout.num_envs, envs, reset=True)

    def step(self, actions: Arrays) -> Arrays:
        arrays = self.inner.step(actions)
        return self._transform.written_arrays(arrays, self.layout.num_envs, None, reset=False)


class _UnderOldNames:
    """A `Dependent` rule from below the selection, which the policy calls from above it."""

    def __init__(self, rule: Rule, old_names: Mapping[NestedKey, NestedKey]) -> None:
        self._rule, self._old_names, self.__name__ = rule, old_names, rule.name

    def __call__(self, td: TensorDictBase, chosen: Any) -> Any:
        return self._rule.fn(_with_old_names(td, self._old_names, ()), chosen)


def _without(td: TensorDictBase, keys: Iterable[NestedKey]) -> TensorDictBase:
    # Unlike `exclude` alone, this shares no nested tensordict with `td`.
    return td.copy().exclude(*keys, inplace=True)


def _with_old_names(
    td: TensorDictBase, old_names: Mapping[NestedKey, NestedKey], hidden: Iterable[NestedKey]
) -> TensorDictBase:
    restored = _without(td, hidden)
    for old, new in old_names.items():
        if (value := td.get(new, None)) is not None:
            restored.set(old, value)
    return restored


def _shared(value: Any, batch_dims: int, agent_shape: tuple[int, ...]) -> Any:
    """A tensor or spec that all agents share, repeated for each agent."""
    batch, rest = value.shape[:batch_dims], value.shape[batch_dims:]
    for _ in agent_shape:
        value = value.unsqueeze(batch_dims)
    return value.expand(*batch, *agent_shape, *rest).clone()
