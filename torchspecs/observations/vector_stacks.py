"""Which observations `vector_stack` applies to."""

import math

from torchrl.envs import EnvBase

from torchspecs.errors import SetupError
from torchspecs.masks.discovery.names import may_name_a_mask
from torchspecs.observations.feed import Feed
from torchspecs.observations.history import Stacking
from torchspecs.observations.names import Names, Route
from torchspecs.observations.selection import (
    BOOKKEEPING,
    Selection,
    dotted,
    input_keys,
    selection_of,
)
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.masking.action_spec import mask_info


def vector_feeds(
    env: EnvBase,
    names: Names,
    routes: tuple[list[Route], list[Route]],
    selection: Selection,
    stacking: Stacking,
) -> tuple[list[Feed], Selection]:
    """A feed for each vector that the networks see, and `selection` with their stacks.

    `routes` are those of `mlp_keys` and `cnn_keys`. An earlier call's stacks stay as they are.
    """
    feeds, stacks, earlier = [], [], selection_of(env).stackings
    for route in _seen(env, names, routes, selection):
        had = earlier.get(route.source)
        if had and stacking.size > 1 and had != stacking:
            raise SetupError(
                f"{dotted(route.source)!r} is stacked already, with vector_stack={had.size} and"
                f" frame_dilation={had.dilation}. Give vector_stack only once."
            )
        if not had and (stacking.size == 1 or _is_never_stacked(env, route)):
            continue
        stacks += [(key, *(had or stacking)) for key in route.targets]
        if not had:
            spec = names.spec(route.source)
            size = math.prod(spec.shape) * spec.dtype.itemsize
            stacking.require_room(size, repr(dotted(route.source)), "vector_stack")
            feeds.append(Feed(route, spec, stacking))
    return feeds, selection._replace(stacks=tuple(stacks))


def _seen(
    env: EnvBase, names: Names, named: tuple[list[Route], list[Route]], selection: Selection
) -> list[Route]:
    """The named vectors, and those that a group sees if nothing of it is named."""
    routes, below = list(named[0]), selection_of(env)
    served = {group.name for some in named for route in some for group in route.targets.values()}
    for group in (each for name, each in groups_of(env).items() if name not in served):
        for key in input_keys(env, group, selection._replace(stacks=below.stacks)):
            if -1 in env.observation_spec[key].shape:
                continue
            if key in below.stackings or not selection.image_layout(key, names.spec(key)):
                routes.append(Route(key, group, {key: group}))
    return routes


def _is_never_stacked(env: EnvBase, route: Route) -> bool:
    """Masks and bookkeeping describe the present, and other layers read them in their own shape."""
    path = as_path(route.source)[len(route.owner.prefix) if route.owner else 0 :]
    is_mask = may_name_a_mask(path[-1]) or mask_info(env).search[0] in (path[-1], dotted(path))
    return is_mask or path[0] in BOOKKEEPING - {"info"}
