"""Plain envs in place of a natively vectorised one, with the settings that its user has changed.

Gymnasium has no list of an env's settings, so they are found among its attributes.
"""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from torchspecs.errors import SetupError

_VECTOR_ONLY = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")
_NOT_SETTINGS = ("_np_random", "_np_random_seed", "closed", "spec")
_FIX = 'Create it with gymnasium.make_vec(..., vectorization_mode="sync")'
_ABSENT = object()


def plain_copies(vector: Any) -> list[gymnasium.Env[Any, Any]]:
    """One plain env for each env of `vector`."""
    spec, count = vector.spec, vector.num_envs
    problem = f"{type(vector.unwrapped).__name__} cannot reset only some of its envs"
    if vector is not vector.unwrapped or spec is None or spec.entry_point is None:
        raise SetupError(f'{problem}. {_FIX} or "async".')
    fresh, other = gymnasium.make_vec(spec), gymnasium.make_vec(spec)
    settings = _settings(vector, fresh, other)
    kwargs = {name: value for name, value in spec.kwargs.items() if name not in _VECTOR_ONLY}
    if "max_episode_steps" in settings:  # A plain env has it in a wrapper.
        kwargs["max_episode_steps"] = int(settings.pop("max_episode_steps"))
    envs = [gymnasium.make(spec.id, **kwargs) for _ in range(count)]
    for name, value in settings.items():
        default = getattr(fresh, name)
        per_env = np.isscalar(default) and isinstance(value, np.ndarray) and value.ndim > 0
        shared = _same(default, getattr(envs[0].unwrapped, name, _ABSENT))
        if not shared or (per_env and value.shape != (count,)):
            raise SetupError(
                f"{problem}, so plain envs take its place, and its changed {name!r} cannot be"
                f" carried over to those. {_FIX}, and change each `env.unwrapped` in its `envs`."
            )
        for index, env in enumerate(envs):
            setattr(env.unwrapped, name, deepcopy(value[index] if per_env else value))
    return envs


def _settings(vector: Any, fresh: Any, other: Any) -> dict[str, Any]:
    """The attributes in which `vector` differs from two new envs, less those that playing sets."""
    changed = {
        name: value
        for name, value in vars(vector).items()
        if name not in _NOT_SETTINGS and hasattr(fresh, name)
        if not _same(value, getattr(fresh, name))
        if _same(vars(fresh).get(name), vars(other).get(name))
    }
    if not changed:
        return changed
    # What a reset overwrites may get its default back, so that a comparison would miss it.
    tried = {k: v for k, v in changed.items() if isinstance(v, int | float | np.ndarray)}
    vars(other).update(deepcopy(tried))
    with suppress(Exception):  # What is not found out here is carried over, or refused.
        other.reset(seed=0)
        other.step(other.action_space.sample())
        if vector.render_mode == "rgb_array":
            other.render_mode = changed.get("render_mode", other.render_mode)
            other.render()
    return {
        name: value
        for name, value in changed.items()
        if name == "render_mode"
        or name not in vars(other)
        or _same(vars(other)[name], tried.get(name, getattr(fresh, name)))
    }


def _same(first: Any, second: Any) -> bool:
    with suppress(Exception):  # Not every value can be compared, or pickled.
        if first is second or np.array_equal(first, second):
            return True
    with suppress(Exception):
        return cloudpickle.dumps(first) == cloudpickle.dumps(second)
    return False
