"""The record of which observations were selected for the network, and how they are prepared."""

from typing import NamedTuple

from torchrl.data import StackedComposite, TensorSpec
from torchrl.envs import EnvBase

from torchspecs.masks.constraints import CONSTRAINT_NAMES
from torchspecs.observations.history import Stacking
from torchspecs.observations.image_layout import ImageLayout, is_picture, layout_of
from torchspecs.spec.batch import Key, as_key, as_path
from torchspecs.torchrl.envs.wrapped import layers
from torchspecs.torchrl.internals.core import ExtendedComposite
from torchspecs.torchrl.masking.transform import TRANSFORM_STATE

# The default networks read these beside any selection.
MISSIONS = {"mission", "scenario"}
# Entries of an observation spec that are bookkeeping, not something to act on.
BOOKKEEPING = {*CONSTRAINT_NAMES, *MISSIONS, *TRANSFORM_STATE, "active", "info"}

# An `ImageLayout` and an `ImageOrigin` as plain tuples, which a run folder can store.
_PlainLayout = tuple[tuple[int, ...], bool, float, float]
_PlainOrigin = tuple[Key, Key | None, _PlainLayout | None, int]


class ImageOrigin(NamedTuple):
    """What a selected image is made from. `source` and `layout` are None for the renderer."""

    key: Key
    source: Key | None
    layout: _PlainLayout | None
    dilation: int


class Selection(NamedTuple):
    """Full keys of the selected images and vectors, and of those that a decoder rebuilds.

    `origins` holds each image's `ImageOrigin` as a plain tuple. `stacks` holds the key, size and
    dilation of each stacked vector, named in `vectors` or not.
    """

    images: tuple[Key, ...] = ()
    vectors: tuple[Key, ...] = ()
    decoded: tuple[Key, ...] = ()
    origins: tuple[_PlainOrigin, ...] = ()
    stacks: tuple[tuple[Key, int, int], ...] = ()

    @property
    def stackings(self) -> dict[Key, Stacking]:
        """`stacks`, by key."""
        return {key: Stacking(size, dilation) for key, size, dilation in self.stacks}

    def image_layout(self, key: Key, spec: TensorSpec) -> ImageLayout | None:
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


def raw_key(key: Key) -> Key:
    """Where an observation is kept as it was, for rules, once it is resized or stacked."""
    *parents, name = as_path(key)
    return as_key((*parents, f"raw_{name}"))


def is_under(key: Key, prefix: tuple[str, ...]) -> bool:
    """Whether a key starts with `prefix`."""
    return as_path(key)[: len(prefix)] == prefix


def dotted(key: Key) -> str:
    """A key as users type it: "agents.observation"."""
    return ".".join(as_path(key))
