"""The wrapper that chooses and prepares what a network sees."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Bounded, Composite
from torchrl.envs import EnvBase, Transform

from torchspecs._extras import require
from torchspecs.actions.dependent import dependent_rules_in
from torchspecs.actions.groups import as_key, as_path
from torchspecs.actions.rules import Dependent, Rule
from torchspecs.envs.adapt import to_torchrl
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.wrappers.frames import FrameFormat
from torchspecs.wrappers.image_feed import ImageFeed
from torchspecs.wrappers.image_layout import layout_of
from torchspecs.wrappers.observation_names import Names, Route, is_called
from torchspecs.wrappers.random_actions import MaskedActions
from torchspecs.wrappers.rendering import Renderer
from torchspecs.wrappers.selection import SelectedObservations, Selection, dotted
from torchspecs.wrappers.stack import wrap

Keys: TypeAlias = str | Iterable[NestedKey]


def select_observations(
    env: Any,
    *,
    mlp_keys: Keys = (),
    cnn_keys: Keys = (),
    decoder_mlp_keys: Keys | None = None,
    decoder_cnn_keys: Keys | None = None,
    screen_size: int = 64,
    grayscale: bool = False,
    frame_stack: int = 1,
    frame_dilation: int = 1,
) -> EnvBase:
    """Choose the observations that networks see, and prepare the images among them.

    The other observations stay in the tensordict, for rules and hooks. A nested key is a tuple or
    a dotted string; without its group's name, it counts for every group that has it. A lone
    unnamed observation takes the name that it is given here.

    Args:
        env: Anything that `with_mask` takes, before or after it.
        mlp_keys: The vectors.
        cnn_keys: The images. On an env that has none, one name for its renderer's picture.
        decoder_mlp_keys: The vectors that `ObservationDecoder` rebuilds; by default `mlp_keys`.
        decoder_cnn_keys: The images that it rebuilds; by default `cnn_keys`.
        screen_size: Images become uint8 `[C, screen_size, screen_size]`. At most 1024.
        grayscale: One channel in place of three.
        frame_stack: Above 1, images become `[frame_stack, C, H, W]`, oldest first. At most 64.
        frame_dilation: The steps between two frames of a stack. At most 64.

    Returns:
        A TorchRL env, whose selection the default networks and `ObservationEncoder` follow.
    """
    form = FrameFormat(screen_size, grayscale, frame_stack, frame_dilation)
    base = to_torchrl(env)
    names = Names(base)
    vectors, images = _routes(names, mlp_keys, cnn_keys)
    decoded = (
        *_decoded(names, "cnn_keys", decoder_cnn_keys, images),
        *_decoded(names, "mlp_keys", decoder_mlp_keys, vectors),
    )
    if not decoded:
        raise SetupError(
            "the decoder keys are all empty; at least one is needed. Leave decoder_mlp_keys and"
            " decoder_cnn_keys out to rebuild all that the encoder sees."
        )
    if images:
        require("cv2", "images")
    elif frame_stack > 1 or grayscale:
        warnings.warn("frame_stack and grayscale act on cnn_keys, which is empty.", stacklevel=2)
    selection = Selection(_targets(images), _targets(vectors), decoded)
    return wrap(base, SelectionTransform(base, names, vectors, images, form, selection))


def needs_renderer(env: Any, *, mlp_keys: Keys = (), cnn_keys: Keys = (), **others: Any) -> bool:
    """Whether `select_observations`, with these options, would take pixels from the renderer."""
    if not cnn_keys:
        return False
    _, images = _routes(Names(to_torchrl(env)), mlp_keys, cnn_keys)
    return any(route.source is None for route in images)


def _routes(names: Names, mlp_keys: Keys, cnn_keys: Keys) -> tuple[list[Route], list[Route]]:
    return names.routes(names.read("mlp_keys", mlp_keys), names.read("cnn_keys", cnn_keys))


def _targets(routes: list[Route]) -> tuple[NestedKey, ...]:
    return tuple(key for route in routes for key in route.targets)


def _decoded(names: Names, option: str, given: Any, routes: list[Route]) -> list[NestedKey]:
    encoded = {key: group for route in routes for key, group in route.targets.items()}
    if given is None:
        return list(encoded)
    wanted = set()
    for name in names.read(f"decoder_{option}", given):
        found = [key for key, group in encoded.items() if is_called(key, group, name)]
        if not found:
            raise UnknownNameError(
                f"decoder_{option} must be a subset of the encoder's {option}: "
                + unknown_name("key", name, map(dotted, encoded))
            )
        wanted.update(found)
    return [key for key in encoded if key in wanted]


class SelectionTransform(Transform):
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
        super().__init__()
        self._selection, self._images, self._shape = selection, images, form.shape
        self._copies = [route for route in vectors if route.source not in route.targets]
        self._feeds = [ImageFeed(route, _source(env, names, route), form) for route in images]
        self._reset_keys = list(env.reset_keys)
        state = set(env.full_state_spec.keys(True, True))
        if clash := state.intersection(selection.images):
            raise SetupError(
                f"the env reads the image {dotted(clash.pop())!r} back as its state, so it cannot"
                " be resized in place. Select a copy, made with RenameTransform."
            )
        replaced = [r for r in (*self._copies, *images) if r.owner and r.source not in state]
        self._dropped = [route.source for route in replaced]
        # Where each of those is found afterwards. A raw image is large: it is kept only for those
        # that get the outer tensordict, which are Dependent rules and envs without a state.
        self._old_names = {r.source: next(iter(r.targets)) for r in replaced if r in self._copies}
        self._raw: dict[NestedKey, NestedKey] = {}
        if any(dependent_rules_in(env.full_action_spec).values()) or not env.batch_locked:
            self._raw = {r.source: _raw_key(r.source) for r in replaced if r in images}
        self._old_names |= self._raw

    def _written(self, td: TensorDictBase, marks: Any, *, reset: bool) -> TensorDictBase:
        new = {kept: td.get(source) for source, kept in self._raw.items()}
        for route in self._copies:
            value = td.get(route.source)
            for key, group in route.targets.items():
                new[key] = value if route.owner else _shared(value, td.ndim, group.agent_shape)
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

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        marks = (tensordict.get(key, None) for key in self._reset_keys)
        fresh = next((mark for mark in marks if mark is not None), None)
        return self._written(tensordict_reset, fresh, reset=True)

    def _reset_on_native_autoreset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._reset(tensordict, tensordict_reset)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._written(next_tensordict, tensordict.get("_step", None), reset=False)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._inv_call(tensordict)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        # The env below must not take a resized image for its own.
        return _with_old_names(tensordict, self._old_names, self._selection.images)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        spec, batch = observation_spec, observation_spec.shape
        new = {kept: spec[source].clone() for source, kept in self._raw.items()}
        for route in self._copies:
            for key, group in route.targets.items():
                leaf = spec[route.source].clone()
                new[key] = leaf if route.owner else _shared(leaf, len(batch), group.agent_shape)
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
        if not isinstance(action_spec, MaskedActions) or not self._old_names:
            return action_spec
        renamed = action_spec.clone()
        renamed.dependent_rules = {
            name: [Dependent(_UnderOldNames(rule, self._old_names)) for rule in some]
            for name, some in action_spec.dependent_rules.items()
        }
        return renamed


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
    """A tensor or spec of the env's as a whole, repeated for each agent."""
    batch, rest = value.shape[:batch_dims], value.shape[batch_dims:]
    for _ in agent_shape:
        value = value.unsqueeze(batch_dims)
    return value.expand(*batch, *agent_shape, *rest).clone()
