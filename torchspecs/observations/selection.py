"""Which observations an env offers, and which of them were selected for the network."""

from typing import Any, NamedTuple

from tensordict import NestedKey
from torchrl.data import Categorical, NonTensor, StackedComposite, TensorSpec
from torchrl.envs import EnvBase

from torchspecs.errors import SpecError
from torchspecs.masks.constraints import CONSTRAINT_NAMES
from torchspecs.observations.history import Stacking
from torchspecs.observations.image_layout import ImageLayout, is_picture, layout_of
from torchspecs.observations.own_inputs import own_inputs
from torchspecs.spec.batch import as_key, as_path
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.wrapped import layers
from torchspecs.torchrl.internals.core import ExtendedComposite
from torchspecs.torchrl.masking.transform import TRANSFORM_STATE

# The default networks read these beside any selection.
MISSIONS = {"mission", "scenario"}
# Entries of an observation spec that are bookkeeping, not something to act on.
BOOKKEEPING = {*CONSTRAINT_NAMES, *MISSIONS, *TRANSFORM_STATE, "active", "info"}


class ImageOrigin(NamedTuple):
    """What a selected image is made from. `source` and `layout` are None for the renderer."""

    key: NestedKey
    source: NestedKey | None
    layout: tuple[Any, ...] | None
    dilation: int


class Selection(NamedTuple):
    """Full keys of the selected images and vectors, and of those that a decoder rebuilds.

    `origins` holds each image's `ImageOrigin` as a plain tuple, which a run folder can store.
    `stacks` holds the key, size and dilation of each stacked vector, named in `vectors` or not.
    """

    images: tuple[NestedKey, ...] = ()
    vectors: tuple[NestedKey, ...] = ()
    decoded: tuple[NestedKey, ...] = ()
    origins: tuple[tuple[Any, ...], ...] = ()
    stacks: tuple[tuple[NestedKey, int, int], ...] = ()

    @property
    def stackings(self) -> dict[NestedKey, Stacking]:
        """`stacks`, by key."""
        return {key: Stacking(size, dilation) for key, size, dilation in self.stacks}

    def image_layout(self, key: NestedKey, spec: TensorSpec) -> ImageLayout | None:
        """The layout of one agent's observation, if networks take it as an image."""
        is_vector = key in self.vectors or key in self.stackings
        is_image = key in self.images or (not is_vector and is_picture(spec))
        return layout_of(spec, channels_first=key in self.images) if is_image else None


class SelectedObservations(ExtendedComposite):
    """An observation spec that knows its selection."""

    extra = Selection()


def selection_of(env: EnvBase) -> Selection:
    """The outermost selection in `env`; an empty one if none was made."""
    for layer in layers(env):
        spec = layer.observation_spec
        # Workers with unequal specs are stacked lazily.
        while isinstance(spec, StackedComposite):
            spec = spec.unbind(spec.dim)[0]
        if isinstance(spec, SelectedObservations) and any(spec.extra):
            return spec.extra
    return Selection()


# TRANSITION: `Spec` has this, `offered_keys`, `input_keys` and `one_spec` (as `observation`).
def observation_keys(env: EnvBase, prefix: tuple[str, ...]) -> list[NestedKey]:
    """The keys of the tensors under `prefix`, except those of nested groups."""
    inner = [group.prefix for group in groups_of(env).values() if len(group.prefix) > len(prefix)]
    return [
        key
        for key, spec in env.observation_spec.items(True, True)
        if is_under(key, prefix)
        and not any(is_under(key, other) for other in inner)
        and not isinstance(spec, NonTensor)
    ]


def offered_keys(env: EnvBase, prefix: tuple[str, ...]) -> list[NestedKey]:
    """Those of `observation_keys` that are not bookkeeping."""
    groups = (group for group in groups_of(env).values() if group.prefix == prefix)
    hidden = BOOKKEEPING.difference(*(own_inputs(env, group) for group in groups))
    return [key for key in observation_keys(env, prefix) if as_path(key)[len(prefix)] not in hidden]


def input_keys(env: EnvBase, group: Group, selection: Selection) -> list[NestedKey]:
    """What a group's network sees: its selected keys, or else all its observations."""
    own = observation_keys(env, group.prefix)
    chosen = [key for key in (*selection.images, *selection.vectors) if key in own]
    if chosen:
        return chosen
    copies = set(map(raw_key, selection.stackings)).difference(selection.stackings)
    keys = [key for key in offered_keys(env, group.prefix) if key not in copies]
    if group.key("is_init") in keys:
        others = [dotted(key) for key in keys if key != group.key("is_init")]
        raise SpecError(
            "the env has an observation named 'is_init', the key that starts a network's memory"
            f" anew. Rename it, or leave it out with mlp_keys={others} in ts.train or"
            " ts.select_observations."
        )
    return keys


def raw_key(key: NestedKey) -> NestedKey:
    """Where an observation is kept as it was, for rules, once it is resized or stacked."""
    *parents, name = as_path(key)
    return as_key((*parents, f"raw_{name}"))


def is_under(key: NestedKey, prefix: tuple[str, ...]) -> bool:
    """Whether a key starts with `prefix`."""
    return as_path(key)[: len(prefix)] == prefix


def dotted(key: NestedKey) -> str:
    """A key as users type it: "agents.observation"."""
    return ".".join(as_path(key))


def one_spec(env: EnvBase, key: NestedKey, group: Group | None) -> TensorSpec:
    """An observation's spec for one agent of `group`; with None, for one env."""
    spec = env.observation_spec[key]
    if -1 in spec.shape:
        raise SpecError(
            f"the observation {key!r} differs in size between agents. Split the group, so"
            " that agents with different observations are in different groups."
        )
    leading = len(env.batch_size) + len(group.agent_shape if group else ())
    spec = spec[(0,) * leading] if leading else spec
    is_count = as_path(key)[-1] == "step_count" and type(spec) is Categorical
    if is_count and group and "step_count" in own_inputs(env, group):
        # Many envs count to n, in the step that runs out of time. A selection takes n as declared.
        size = spec.n + (key not in selection_of(env).vectors)
        return Categorical(size, spec.shape, spec.device, spec.dtype)
    return spec
