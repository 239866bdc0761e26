"""The wrapper that chooses and prepares what a network sees."""

import warnings
from collections.abc import Iterable
from itertools import starmap
from typing import Any, TypeAlias

from tensordict import NestedKey, TensorDictBase
from torchrl.envs import EnvBase

from torchspecs._arguments import whole_number
from torchspecs._extras import require
from torchspecs.envs.registry import to_torchrl
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.observations.frames import FrameFormat
from torchspecs.observations.image_feed import ImageFeed, Renderer
from torchspecs.observations.image_layout import layout_of
from torchspecs.observations.names import Names, Route, is_called
from torchspecs.observations.selection import ImageOrigin, Selection, dotted, selection_of
from torchspecs.observations.transform import SelectionTransform
from torchspecs.observations.vector_stacks import vector_feeds
from torchspecs.torchrl.envs.wrapped import transforms_in, wrap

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
    vector_stack: int = 1,
    frame_dilation: int = 1,
) -> EnvBase:
    """Choose the observations that networks see, prepare the images, and stack past values.

    The other observations stay in the tensordict, for rules and hooks. A nested key is a tuple or
    a dotted string; without its group's name, it applies to every group that has it. If the only
    observation is unnamed, it takes the name given here.

    Args:
        env: Anything that `with_mask` takes. The two can be called in either order.
        mlp_keys: The vectors.
        cnn_keys: The images. On an env that has none, one name for the rendered image.
        decoder_mlp_keys: The vectors that `ObservationDecoder` reconstructs; by default `mlp_keys`.
        decoder_cnn_keys: The images that it reconstructs; by default `cnn_keys`.
        screen_size: Images become uint8 `[C, screen_size, screen_size]`. At most 1024.
        grayscale: One channel instead of three.
        frame_stack: Above 1, images become `[frame_stack, C, H, W]`, oldest first. At most 64.
        vector_stack: Above 1, each vector that the networks see becomes `[vector_stack, ...]`,
            oldest first. It needs no keys. Masks and missions are not stacked. At most 64.
        frame_dilation: The steps between two entries of either stack. At most 64.

    Returns:
        A TorchRL env, whose selection the default networks and `ObservationEncoder` follow.
    """
    form = FrameFormat(screen_size, grayscale, frame_stack, frame_dilation)
    stacking = form.stacking._replace(size=whole_number("vector_stack", vector_stack, 1, 64))
    if isinstance(vector_stack, bool):
        raise SetupError(f"vector_stack is {vector_stack}; expected a whole number from 1 to 64.")
    base = to_torchrl(env)
    names = Names(base)
    given: dict[str, Any] = {"mlp_keys": mlp_keys, "cnn_keys": cnn_keys}
    given |= {"decoder_mlp_keys": decoder_mlp_keys, "decoder_cnn_keys": decoder_cnn_keys}
    routes: tuple[list[Route], list[Route]] = [], []
    selection = selection_of(base)
    if stacking.size == 1 or any(starmap(names.read, given.items())):
        routes = names.routes(mlp_keys, cnn_keys)
        selection = _selection(names, *routes, decoder_mlp_keys, decoder_cnn_keys, form)
    vectors, images = routes
    if images:
        require("cv2", "images")
    elif frame_stack > 1 or grayscale:
        warnings.warn(
            "frame_stack and grayscale act on cnn_keys, which is empty. vector_stack stacks"
            " vectors.",
            stacklevel=2,
        )
    feeds, selection = vector_feeds(base, names, routes, selection, stacking)
    if stacking.size > 1 and not selection.stacks:
        warnings.warn(
            "vector_stack acts on the vectors that the network sees, and there are none. Name them"
            " in mlp_keys. frame_stack stacks images.",
            stacklevel=2,
        )
    feeds += [ImageFeed(route, _source(base, names, route), form) for route in images]
    return wrap(base, SelectionTransform(base, vectors, feeds, selection))


def _selection(
    names: Names,
    vectors: list[Route],
    images: list[Route],
    decoder_mlp_keys: Any,
    decoder_cnn_keys: Any,
    form: FrameFormat,
) -> Selection:
    decoded = (
        *_decoded(names, "cnn_keys", decoder_cnn_keys, images),
        *_decoded(names, "mlp_keys", decoder_mlp_keys, vectors),
    )
    if not decoded:
        raise SetupError(
            "the decoder keys are all empty; at least one is needed. Leave decoder_mlp_keys and"
            " decoder_cnn_keys out to reconstruct all of the encoder's inputs."
        )
    origins = tuple(origin for route in images for origin in _origins(names, route, form))
    return Selection(_targets(images), _targets(vectors), decoded, origins)


def _source(env: EnvBase, names: Names, route: Route) -> Any:
    if route.source is None:
        return Renderer(env, names.why_rendered(route))
    return layout_of(names.spec(route.source))


def needs_renderer(env: Any, *, mlp_keys: Keys = (), cnn_keys: Keys = (), **others: Any) -> bool:
    """Whether `select_observations`, with these options, would take pixels from the renderer."""
    if not cnn_keys:
        return False
    _, images = Names(to_torchrl(env)).routes(mlp_keys, cnn_keys)
    return any(route.source is None for route in images)


def before_selection(env: EnvBase, steps: TensorDictBase) -> TensorDictBase:
    """Steps of `env` with the simulator's own vectors, for code that was written for those."""
    for transform in transforms_in(env, SelectionTransform):
        after = transform.with_old_vectors(steps.get("next"))
        steps = transform.with_old_vectors(steps).set("next", after)
    return steps


def _targets(routes: list[Route]) -> tuple[NestedKey, ...]:
    return tuple(key for route in routes for key in route.targets)


def _origins(names: Names, route: Route, form: FrameFormat) -> list[tuple[Any, ...]]:
    layout = None if route.source is None else layout_of(names.spec(route.source))
    origin = route.source, layout and tuple(layout), form.stacking.dilation
    return [tuple(ImageOrigin(key, *origin)) for key in route.targets]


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
