"""The transform that renames and prepares the selected observations."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Bounded, Composite
from torchrl.envs import EnvBase

from torchspecs.actions.groups import as_key, as_path
from torchspecs.actions.rules import Dependent, Rule
from torchspecs.envs.arrays import ArrayEnv, ArrayLayer
from torchspecs.envs.codecs import Arrays
from torchspecs.errors import SetupError
from torchspecs.masking.action_spec import MaskedActionSpec, mask_info
from torchspecs.masking.transform import ResettingTransform, state_keys
from torchspecs.observations.frames import FrameFormat
from torchspecs.observations.image_feed import ImageFeed, Renderer
from torchspecs.observations.image_layout import layout_of
from torchspecs.observations.names import Names, Route
from torchspecs.observations.selection import SelectedObservations, Selection, dotted


class SelectionTransform(ResettingTransform):
    """Writes each selected observation under its name, and marks the selection on the spec."""

    def __init__(
        self,
        env: EnvBase,
        names: Names,
        vectors: list[Route],
        images: list[Route],
        form: FrameFormat,
        selection: Selection,
    ) -> None:
        super().__init__(env)
        self._selection, self._images, self._shape = selection, images, form.shape
        self._copies = [route for route in vectors if route.source not in route.targets]
        self._feeds = [ImageFeed(route, _source(env, names, route), form) for route in images]
        state = set(env.full_state_spec.keys(True, True))
        if clash := state.intersection(selection.images):
            raise SetupError(
                f"the env reads the image {dotted(clash.pop())!r} back as its state, so it cannot"
                " be resized in place. Select a copy, made with RenameTransform."
            )
        replaced = [r for r in (*self._copies, *images) if r.owner and r.source not in state]
        self._dropped = [route.source for route in replaced]
        # Where each of those is found afterwards. A raw image is large: it is kept only for the
        # rules that get the outer tensordict: Dependent ones, and those of a stateless env.
        self._old_names = {r.source: next(iter(r.targets)) for r in replaced if r in self._copies}
        raw = {r.source: _raw_key(r.source) for r in replaced if r in images}
        has_dependent = any(mask_info(env).dependent.values())
        # `state_keys` comes last: on a batched env it may have to build a worker's env.
        keeps_raw = raw and (has_dependent or not env.batch_locked or state_keys(env))
        self._raw: dict[NestedKey, NestedKey] = raw if keeps_raw else {}
        self._old_names |= self._raw

    def layer_on(self, inner: ArrayEnv) -> ArrayEnv:
        return _SelectionArrays(inner, self) if self._copies or self._feeds else inner

    def clone(self) -> "SelectionTransform":
        copied: SelectionTransform = super().clone()
        copied._feeds = [feed.blank() for feed in self._feeds]
        return copied

    def _copied(self, read: Callable[[NestedKey], Any], batch_dims: int) -> dict[NestedKey, Any]:
        """The raw images and the renamed vectors under their new keys, as tensors or as specs."""
        new = {kept: read(source) for source, kept in self._raw.items()}
        for source, owner, targets in self._copies:
            for key, group in targets.items():
                value = read(source)
                new[key] = value if owner else _shared(value, batch_dims, group.agent_shape)
        return new

    def written(self, td: TensorDictBase, marks: Any, *, reset: bool) -> TensorDictBase:
        """`td` with the selection. `marks` says which envs have moved; None means all."""
        new = self._copied(td.get, td.ndim)
        if self._feeds:
            count = td.batch_size.numel()
            chosen = np.ones(count) if marks is None else marks.numpy(force=True)
            envs = np.flatnonzero(chosen.reshape(count, -1).any(-1))
            for feed in self._feeds:
                new |= feed.advance(td, envs, reset=reset)
        if not new:
            return td
        # A new tensordict: the env below may keep the one that it returned.
        written = _without(td, self._dropped)
        for key, value in new.items():
            written.set(key, value)
        return written

    def after_reset(self, td: TensorDictBase, marks: Any) -> TensorDictBase:
        for feed in self._feeds:
            feed.follow(self.container)
        return self.written(td, marks, reset=True)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.written(next_tensordict, tensordict.get("_step", None), reset=False)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        # The env below must not take a resized image for its own.
        return _with_old_names(tensordict, self._old_names, self._selection.images)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        spec, batch = observation_spec, observation_spec.shape
        new = self._copied(lambda key: spec[key].clone(), len(batch))
        for route in self._images:
            for key, group in route.targets.items():
                frame = Bounded(0, 255, torch.Size(self._shape), spec.device, torch.uint8)
                new[key] = frame.expand(*batch, *group.agent_shape, *self._shape)
        for route in (*self._copies, *self._images):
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
    """Runs the transform itself, whose work on images outweighs a tensordict's cost."""

    def __init__(self, inner: ArrayEnv, transform: SelectionTransform) -> None:
        super().__init__(inner)
        self._transform = transform

    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        td = self.layout.tensordict(self.inner.reset(envs, **kwargs))
        marks = None if envs is None else torch.from_numpy(np.isin(range(td.numel()), envs))
        return self.layout.arrays(self._transform.after_reset(td, marks))

    def step(self, actions: Arrays) -> Arrays:
        td = self.layout.tensordict(self.inner.step(actions))
        return self.layout.arrays(self._transform.written(td, None, reset=False))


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


def _source(env: EnvBase, names: Names, route: Route) -> Any:
    if route.source is None:
        return Renderer(env, names.why_rendered(route))
    return layout_of(names.spec(route.source))


def _raw_key(key: NestedKey) -> NestedKey:
    *parents, name = as_path(key)
    return as_key((*parents, f"raw_{name}"))


def _shared(value: Any, batch_dims: int, agent_shape: tuple[int, ...]) -> Any:
    """A tensor or spec that all agents share, repeated for each agent."""
    batch, rest = value.shape[:batch_dims], value.shape[batch_dims:]
    for _ in agent_shape:
        value = value.unsqueeze(batch_dims)
    return value.expand(*batch, *agent_shape, *rest).clone()
