"""Describes the user's own code, so that `compare` and a resume can tell hooks or envs apart.

A name is not enough: an edited function keeps its name, and all lambdas share one. A needless
difference only keeps two runs apart, or has a replay buffer filled anew.
"""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch
from torch import nn
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.masks.discovery.places import wrappers_of
from torchspecs.masks.rules import Rule
from torchspecs.missions.env import mission_layer
from torchspecs.torchrl.envs.wrapped import transforms_in
from torchspecs.torchrl.masking.transform import MaskTransform

_OF_THE_STEPS = ("env", "mask", "rule", "mask_hook", "opponent")
_SPACES = ("observation_space", "action_space", "observation_spaces", "action_spaces")
_MOST_LEVELS = 12
_MOST_FACTS = 20_000


def record_code(code: Mapping[str, object]) -> dict[str, str]:
    """For each part that is given, its name and a digest of its code and of the values it holds."""
    records = {}
    for part, value in code.items():
        if value is not None:
            digest = hashlib.sha256()
            with suppress(Exception):  # An object that resists a look must not stop a run.
                for fact in islice(_facts(value, _MOST_LEVELS), _MOST_FACTS):
                    digest.update(repr(fact).encode())
            records[part] = f"{_name(value)}#{digest.hexdigest()[:8]}"
    return records


def edited_parts(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The parts that decide what an env's steps are, and that both records hold, but unalike."""
    shared = [part for part in _OF_THE_STEPS if part in before and part in now]
    return [part for part in shared if before[part] != now[part]]


def factory_arguments(factory: object) -> dict[str, str]:
    """The plain values that a `functools.partial` gives an env, as `env_kwargs` would."""
    if not isinstance(factory, partial):
        return {}
    arguments = {str(place): value for place, value in enumerate(factory.args)} | factory.keywords
    return {
        name: repr(value)
        for name, value in arguments.items()
        if isinstance(value, bool | int | float | str) and "seed" not in name.lower()
    }


def _name(value: object) -> str:
    if isinstance(value, Rule):
        return value.name
    if isinstance(value, partial):
        return _name(value.func)
    return str(getattr(value, "__name__", type(value).__name__))


def _facts(value: object, levels: int) -> Iterator[object]:
    """What sets `value` apart, in a form that is the same in every process."""
    yield value.__qualname__ if isinstance(value, type) else type(value).__qualname__
    if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
        yield repr(value)
    elif isinstance(value, np.ndarray | torch.Tensor):
        yield tuple(value.shape), repr(value.reshape(-1)[:_MOST_FACTS].tolist())
    elif isinstance(value, nn.Module) and not isinstance(value, EnvBase):
        yield repr(value)  # Its layers. Its weights follow from the seed.
    elif levels:
        for part in _parts(value):
            yield from _facts(part, levels - 1)


def _parts(value: object) -> list[object]:
    if isinstance(value, Mapping):
        # Each run of a group has another seed, which its factory or its hook may hold.
        pairs = [pair for pair in value.items() if "seed" not in str(pair[0]).lower()]
        return [each for pair in pairs for each in pair]
    if isinstance(value, list | tuple):
        return [len(value), *value[:_MOST_FACTS]]
    if isinstance(value, set | frozenset):
        return [*sorted(map(repr, value))]
    if isinstance(value, Rule):
        return [value.fn]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, _settings(value.__self__)]
    if isinstance(value, FunctionType):
        return [value.__code__, _values_read_by(value)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, EnvBase):
        return _parts_of_env(value)
    if hasattr(type(value), "step"):
        return [_arguments_of(value)]
    is_callable_object = callable(value) and not isinstance(value, type)
    return [_settings(value)] if is_callable_object else []


def _parts_of_env(env: EnvBase) -> list[object]:
    rules = [transform.rules for transform in transforms_in(env, MaskTransform)]
    shapes = {str(key): list(spec.shape) for key, spec in env.observation_spec.items(True, True)}
    assigner = mission_layer(env)
    scenarios = [vars(scenario) for scenario in assigner.scenarios] if assigner else []
    simulation = simulation_of(env)
    if simulation.workers:
        return [rules, shapes, scenarios, simulation.workers.started()[:1]]
    return [rules, shapes, scenarios, _arguments_of(simulation.simulator)]


def _arguments_of(env: object) -> list[tuple[type, dict[str, object]]]:
    """What an env and its wrappers were built with, as far as they keep it under the same name."""
    layers: list[tuple[type, dict[str, object]]] = []
    for layer in wrappers_of(env):
        own = getattr(layer, "__dict__", {})
        names = [name for name in _parameters_of(type(layer)) if name != "env"]
        kept = {name: own.get(name, own.get(f"_{name}")) for name in names}
        made_with = getattr(own.get("spec"), "kwargs", {})  # From `gymnasium.make`.
        spaces = {name: repr(own[name]) for name in _SPACES if name in own}
        layers.append((type(layer), kept | made_with | spaces))
    return layers


def _parameters_of(kind: type) -> list[str]:
    try:
        return list(inspect.signature(kind).parameters)
    except ValueError:  # A compiled class may have no signature.
        return []


def _settings(owner: object) -> dict[str, object]:
    """An object's attributes. Those of an env are its state, and so are left out."""
    return {} if hasattr(owner, "step") else dict(getattr(owner, "__dict__", {}))


def _values_read_by(function: FunctionType) -> dict[str, object]:
    """Its defaults, and the variables of its closure and its module."""
    parameters = inspect.signature(function).parameters.values()
    values = {one.name: one.default for one in parameters if one.default is not one.empty}
    with suppress(ValueError):  # A variable of the closure may be unset.
        outer = inspect.getclosurevars(function)
        values |= {**outer.globals, **outer.nonlocals}
    return {name: _part_read_by(function, values[name]) for name in sorted(values)}


def _part_read_by(function: FunctionType, value: object) -> object:
    """A library's function goes by its name, and a config by the entries in use."""
    if isinstance(value, FunctionType) and value.__module__ != function.__module__:
        return value.__qualname__
    if isinstance(value, Mapping):
        keys = [key for key in function.__code__.co_consts if isinstance(key, str)]
        return {key: value[key] for key in keys if key in value} or value
    if callable(value) or isinstance(value, ModuleType | torch.Tensor | Rule):
        return value
    attributes = _settings(value)
    used = {name: attributes[name] for name in function.__code__.co_names if name in attributes}
    return used or value
