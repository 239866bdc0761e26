"""Resolves the names in `mlp_keys` and `cnn_keys` to an env's observations."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import NamedTuple

import torch
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from torchspecs.envs.global_state import has_critic_only_state
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.masks.constraints import CONSTRAINT_NAMES
from torchspecs.observations.image_layout import is_picture, layout_of
from torchspecs.observations.selection import BOOKKEEPING, dotted
from torchspecs.spec.batch import Key, as_path
from torchspecs.spec.groups import Group
from torchspecs.torchrl.spec import tensor_spec_of

# What adapters call an observation that the env itself gave no name.
_UNNAMED = ("observation", "pixels")
_POLICY_KEYS = {"action", "action_log_prob", "logits", "action_value"}
_STEP_KEYS = {"next", "reward", "done", "terminated", "truncated", "collector"}
_RESERVED = BOOKKEEPING | _POLICY_KEYS | _STEP_KEYS


class Route(NamedTuple):
    """Where a selected observation comes from, and the key that it gets in each group.

    `source` is None for the renderer. `owner` is None for an observation that all agents share.
    """

    source: Key | None
    owner: Group | None
    targets: Mapping[Key, Group]

    @property
    def key(self) -> Key:
        """The first of its targets, and with an owner the only one."""
        return next(iter(self.targets))

    @property
    def agent_shape(self) -> tuple[int, ...]:
        """The axes of its source between the envs' and its own."""
        return self.owner.agent_shape if self.owner else ()


class Names:
    """The observations of an env, under every name that users may give them."""

    def __init__(self, env: EnvBase) -> None:
        self.env_spec = tensor_spec_of(env)
        self._groups = list(self.env_spec.groups.values())
        self._owners: dict[Key, Group | None] = dict.fromkeys(self.env_spec.observation_keys(()))
        if has_critic_only_state(env):  # Naming an agent's vector "state" must not reveal it.
            del self._owners["state"]
        for group in self._groups:
            self._owners |= dict.fromkeys(self.env_spec.observation_keys(group.prefix), group)
        self._offered = [key for key in self._owners if self._inner(key)[0] not in BOOKKEEPING]

    def _inner(self, key: Key) -> tuple[str, ...]:
        owner = self._owners[key]
        return as_path(key)[len(owner.prefix) if owner else 0 :]

    def spec(self, key: Key) -> TensorSpec:
        """An observation's spec, without the axes of envs and agents."""
        return self.env_spec.observation(key, self._owners[key])

    def _source_spec(self, route: Route) -> TensorSpec:
        assert route.source is not None
        return self.spec(route.source)

    def read(self, option: str, value: object) -> list[str]:
        """One key or several, nested or not, as dotted names without repeats."""
        if value is None:
            return []
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            keys = list(value)
        else:
            keys = [value]
        if isinstance(value, set | frozenset):
            keys.sort(key=str)  # The order decides the network's weights.
        paths = [key if isinstance(key, list | tuple) else [key] for key in keys]
        for key, path in zip(keys, paths, strict=True):
            if not path or not all(isinstance(part, str) and part.strip() for part in path):
                raise SetupError(
                    f"{option} holds {key!r:.60}; expected names of observations, such as"
                    ' ["state"] or [("sensors", "camera")].'
                )
        names = [".".join(part.strip() for part in path) for path in paths]
        if isinstance(value, tuple) and names and self._is_one_nested_key(names):
            return [".".join(names)]
        return list(dict.fromkeys(names))

    def _is_one_nested_key(self, names: list[str]) -> bool:
        in_group = len(names) > 1 and names[0] in (group.name for group in self._groups)
        exists = bool(self._matching(".".join(names)))
        return in_group or (exists and not all(map(self._matching, names)))

    def _matching(self, name: str) -> list[Key]:
        """The keys that match `name`. A group's own keys take priority over shared ones."""
        found = [key for key, owner in self._owners.items() if is_called(key, owner, name)]
        return [key for key in found if self._owners[key]] or found

    def routes(self, mlp_keys: object, cnn_keys: object) -> tuple[list[Route], list[Route]]:
        """The routes of the vectors and of the images."""
        vectors = self.read("mlp_keys", mlp_keys)
        images = self.read("cnn_keys", cnn_keys)
        if not vectors and not images:
            raise SetupError(
                "mlp_keys and cnn_keys are both empty; at least one key is needed. This env offers"
                f" {self._listed()}."
            )
        of_images = [route for name in images for route in self._image(name, bool(vectors))]
        of_vectors = [route for name in vectors for route in self._vector(name)]
        return self._distinct(of_vectors, of_images)

    def _vector(self, name: str) -> list[Route]:
        if self._offered and all(is_picture(self.spec(key)) for key in self._offered):
            raise SetupError(
                f"mlp_keys has {name!r}, but this env has only images ({self._listed()}), and"
                " vectors cannot come from an image-only env. Use cnn_keys."
            )
        routes = self._existing(name) or self._renamed(name)
        if not routes:
            raise UnknownNameError(self._unknown(name))
        for route in routes:
            spec = self._source_spec(route)
            if is_picture(spec):
                raise SetupError(
                    f"mlp_keys has {name!r}, an image of shape {list(spec.shape)}, and an MLP"
                    " takes only vectors. Move it to cnn_keys."
                )
        return routes

    def _image(self, name: str, vectors_wanted: bool) -> list[Route]:
        routes = self._existing(name)
        if not routes:
            renamed = self._renamed(name)
            specs = [self._source_spec(route) for route in renamed]
            if specs and all(_is_wanted_image(spec, vectors_wanted) for spec in specs):
                routes = renamed
            elif self._is_likely_typo(name):
                raise UnknownNameError(self._unknown(name))
            else:
                return [Route(None, None, self._new_keys(name))]
        for route in routes:
            spec = self._source_spec(route)
            if not _is_one_frame(spec):
                advice = "Move it to mlp_keys; a new name in cnn_keys gets the renderer's pixels."
                raise SetupError(
                    f"cnn_keys has {name!r}, of shape {list(spec.shape)}; expected an image:"
                    " [H, W], [H, W, C] or [C, H, W], with 1 or 3 channels. "
                    + ("Stack frames with frame_stack instead." if is_picture(spec) else advice)
                )
        return routes

    def _is_likely_typo(self, name: str) -> bool:
        """Whether a new name is a typo, rather than a request for the rendered image."""
        frames = [key for key in self._offered if _is_one_frame(self.spec(key))]
        small = [dotted(self._inner(key)).lower() for key in frames]
        has_picture = any(is_picture(self.spec(key)) for key in self._offered)
        return has_picture or bool(get_close_matches(name.lower(), small, cutoff=0.8))

    def _existing(self, name: str) -> list[Route]:
        routes = []
        for key in self._matching(name):
            owner = self._owners[key]
            inner = self._inner(key)
            if inner[0] in CONSTRAINT_NAMES:
                raise SetupError(
                    f"{name!r} limits the actions and is not a network input. It is always"
                    " kept; leave it out of the keys."
                )
            groups = [owner] if owner else self._groups
            routes.append(Route(key, owner, {group.key(*inner): group for group in groups}))
        return routes

    def _renamed(self, name: str) -> list[Route]:
        """Routes that give `name` to each group's only observation, if that one is unnamed."""
        routes = []
        for target, group in self._new_keys(name).items():
            own = [key for key in self._offered if self._owners[key] is group]
            if len(own) != 1 or dotted(self._inner(own[0])) not in _UNNAMED:
                return []
            routes.append(Route(own[0], group, {target: group}))
        return routes

    def _new_keys(self, name: str) -> dict[Key, Group]:
        named = [group for group in self._groups if name.startswith(f"{group.name}.")]
        name = name.removeprefix(f"{named[0].name}.") if named else name
        if "." in name or name in (group.name for group in self._groups):
            raise UnknownNameError(self._unknown(name))
        if name in _RESERVED or name.startswith("_"):
            raise SetupError(f"{name!r} is a name that TorchRL or torchspecs uses. Pick another.")
        return {group.key(name): group for group in named or self._groups}

    def _distinct(self, *kinds: list[Route]) -> tuple[list[Route], list[Route]]:
        """Drop duplicate routes, and refuse two different uses of one source or key."""
        taken: dict[tuple[str, Key | None], tuple[int, Route]] = {}
        kept: tuple[list[Route], list[Route]] = [], []
        for kind, routes in enumerate(kinds):
            for route in routes:
                claims = [("from", route.source), *(("to", key) for key in route.targets)]
                earlier = next((taken[claim] for claim in claims if claim in taken), None)
                if earlier is None:
                    taken |= dict.fromkeys(claims, (kind, route))
                    kept[kind].append(route)
                elif earlier != (kind, route):
                    raise SetupError(self._clash(earlier[1], route))
        return kept

    def _clash(self, *routes: Route) -> str:
        first, second = (dotted(route.key) for route in routes)
        if first == second:
            return f"{first!r} is in both mlp_keys and cnn_keys. Give each its own name."
        source = routes[0].source
        one = "the rendered image" if source is None else f"the observation {dotted(source)!r}"
        return (
            f"{first!r} and {second!r} would both be {one}. Give one name for it; this env offers"
            f" {self._listed()}."
        )

    def _known(self) -> list[str]:
        return list(dict.fromkeys(dotted(self._inner(key)) for key in self._offered))

    def _listed(self) -> str:
        return ", ".join(map(repr, self._known())) or "no observation"

    def _unknown(self, name: str) -> str:
        qualified = any(name.startswith(f"{group.name}.") for group in self._groups)
        known = map(dotted, self._offered) if qualified else self._known()
        return unknown_name("observation", name, known)

    def why_rendered(self, route: Route) -> str:
        """Start a message about a name that was taken to mean the rendered image."""
        name = as_path(route.key)[-1]
        return (
            f"cnn_keys has {name!r}, which is not among this env's observations ({self._listed()})"
            " and so would come from its renderer"
        )


def is_called(key: Key, owner: Group | None, name: str) -> bool:
    """Whether `name` is the key or one of its parents, with or without the group's name."""
    inner = as_path(key)[len(owner.prefix) if owner else 0 :]
    forms = [as_path(key), inner, inner[1:] if inner[0] == "observation" else inner]
    is_group = owner is not None and name == owner.name
    return not is_group and any(f"{dotted(form)}.".startswith(f"{name}.") for form in forms)


def _is_one_frame(spec: TensorSpec) -> bool:
    layout = layout_of(spec)
    if layout is None or len(layout.shape) > 3:
        return False
    return layout.colours in (1, 3) or (layout.colours == 4 and layout.channels_last)


def _is_wanted_image(spec: TensorSpec, vectors_wanted: bool) -> bool:
    """Whether the only observation is the image that was asked for, and not a table of numbers."""
    likely = _is_one_frame(spec) and (len(spec.shape) == 3 or spec.dtype == torch.uint8)
    return is_picture(spec) or (likely and not vectors_wanted)
