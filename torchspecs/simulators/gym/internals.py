"""Plain envs in place of a natively vectorised one, with the settings that its user has changed.

Gymnasium has no list of an env's settings, so they are found among its attributes.
"""

from contextlib import suppress
from copy import deepcopy
from dataclasses import is_dataclass
from operator import is_
from types import SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from torchspecs.errors import SetupError

_VECTOR_ONLY = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")
_NOT_SETTINGS = ("_np_random", "_np_random_seed", "closed", "spec")
_FIX = 'Create it with gymnasium.make_vec(..., vectorization_mode="sync")'
_ABSENT = object()


class PlainCopies:
    """One plain env for each env of a vector env that is registered with both entry points."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector
        spec = vector.spec
        kwargs = {name: value for name, value in spec.kwargs.items() if name not in _VECTOR_ONLY}
        limit = getattr(vector, "max_episode_steps", None)
        if isinstance(limit, int):
            kwargs["max_episode_steps"] = limit
        self.envs = [gymnasium.make(spec.id, **kwargs) for _ in range(vector.num_envs)]
        self._carried: set[str] = set()
        self._carry_over()

    def follow_settings(self) -> None:
        """Carry over what the user has changed since. Nothing else touches the vector env."""
        now = vars(self._vector)
        is_kept = len(now) == len(self._values) and all(map(is_, now.values(), self._values))
        if not (is_kept and all(_same(now[name], old) for name, old in self._contents.items())):
            self._carry_over()

    def _carry_over(self) -> None:
        vector = self._vector
        fresh = gymnasium.make_vec(vector.spec)
        settings = _settings(vector, fresh, gymnasium.make_vec(vector.spec))
        # A setting may have got its default back.
        settings |= {name: getattr(vector, name) for name in self._carried - settings.keys()}
        for name, value in settings.items():
            self._set(name, value, getattr(fresh, name))
            self._carried.add(name)
        self._values = list(vars(vector).values())
        self._contents = {
            name: deepcopy(value)
            for name, value in vars(vector).items()
            if name not in _NOT_SETTINGS and _is_plain_data(value)
        }

    def _set(self, name: str, value: Any, default: Any) -> None:
        # A plain env has its step limit in a wrapper.
        if name == "max_episode_steps" and self.envs[0].has_wrapper_attr("_max_episode_steps"):
            for env in self.envs:
                env.set_wrapper_attr("_max_episode_steps", int(value))
            return
        per_env = np.isscalar(default) and isinstance(value, np.ndarray) and value.ndim > 0
        own = getattr(self.envs[0].unwrapped, name, _ABSENT)
        shared = name in self._carried or _same(default, own)
        if not shared or (per_env and value.shape != (len(self.envs),)):
            raise SetupError(
                f"{type(self._vector).__name__} cannot reset only some of its envs, so plain envs"
                f" take its place, and its changed {name!r} cannot be carried over to those."
                f" {_FIX}, and change each `env.unwrapped` in its `envs`."
            )
        for index, env in enumerate(self.envs):
            setattr(env.unwrapped, name, deepcopy(value[index] if per_env else value))


def frames_skipped(wrapper: object) -> int | None:
    """The steps that Stable-Baselines3's `MaxAndSkipEnv` takes with one action."""
    return vars(wrapper).get("_skip")


def _is_plain_data(value: object) -> bool:
    """Whether it may be changed in place, and is cheap to compare."""
    if isinstance(value, list):
        return all(map(np.isscalar, value))
    return isinstance(value, np.ndarray | dict | SimpleNamespace) or is_dataclass(value)


def _settings(vector: Any, fresh: object, other: Any) -> dict[str, object]:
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
