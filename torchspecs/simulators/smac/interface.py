"""Recognises a SMAC-style env, and puts its two interfaces behind one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from torchspecs._arguments import short_seed
from torchspecs.envs.base import ResetOptions
from torchspecs.errors import SimulatorError, SpecError
from torchspecs.masks.discovery.places import Place, member, renumbering_wrapper
from torchspecs.simulators.gym.conversions import first_reset

_MASK_METHODS = ("get_avail_actions", "get_avail_agent_actions")
_ENV_INFO = ("n_agents", "n_actions", "obs_shape")


def is_smac_style(env: object) -> bool:
    """Whether `env` is a team of like agents that lists the available actions of each."""
    if isinstance(env, type) or not any(_method(env, name) for name in _MASK_METHODS):
        return False
    if not _is_gymnasium(env):
        return all(_method(env, name) for name in ("get_env_info", "get_obs", "reset", "step"))
    if not _has_spaces_of_a_team(env) or _has_mask_of_one_agent(env):
        return False
    with suppress(TypeError):  # A method that needs arguments is left to the general search.
        masks = Team(env).available_actions()
        return _is_list(masks) and all(np.ndim(mask) == 1 for mask in masks)
    return False


def _method(env: object, name: str) -> Callable[..., Any] | None:
    found = member(env, name)
    return found if callable(found) else None


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) or np.ndim(value) > 0


def _is_gymnasium(env: object) -> bool:
    spaces_of_env = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    return isinstance(env, gymnasium.Env) and all(
        isinstance(space, spaces.Space) for space in spaces_of_env
    )


def _has_spaces_of_a_team(env: Any) -> bool:
    seen = env.observation_space
    choices = env.action_space
    return (
        isinstance(seen, spaces.Tuple)
        and isinstance(choices, spaces.Tuple)
        and len(seen) == len(choices) > 0
        and all(space == seen[0] for space in seen)
        and all(isinstance(space, spaces.Discrete) and not space.start for space in choices)
        and not (env is not env.unwrapped and _changes_actions(env))
    )


def _changes_actions(env: object) -> bool:
    return any(
        renumbering_wrapper(env, Place("method", (name,)))
        for name in _MASK_METHODS
        if _method(env, name)
    )


def _has_mask_of_one_agent(env: object) -> bool:
    """One agent may have tuple spaces too. This resets the env."""
    return bool(_method(env, "action_masks")) or "action_mask" in (first_reset(env)[1] or ())


class Team:
    """One simulator: a Gymnasium env with tuple spaces, or a `MultiAgentEnv` with no spaces.

    Attributes:
        observation_space: One agent's.
        action_counts: How many actions each agent has.
        mask_method: The name of the method that gave the last masks.
    """

    mask_method = _MASK_METHODS[0]
    max_steps: int | None = None

    def __init__(self, simulator: Any) -> None:
        self.simulator = simulator
        self.is_gymnasium = _is_gymnasium(simulator)
        if self.is_gymnasium:
            self.observation_space = simulator.observation_space[0]
            self.action_counts = [int(space.n) for space in simulator.action_space]
            return
        sizes = self._call("get_env_info")
        if not isinstance(sizes, Mapping) or not sizes.keys() >= set(_ENV_INFO):
            raise SpecError(
                f"the env's get_env_info() returned {sizes!r:.120}; expected a dict with"
                f" {list(_ENV_INFO)}. Add what is missing."
            )
        shape = tuple(np.ravel(sizes["obs_shape"]).tolist())
        self.observation_space = spaces.Box(-np.inf, np.inf, shape)
        self.action_counts = [int(sizes["n_actions"])] * sizes["n_agents"]
        self.max_steps = sizes.get("episode_limit")

    def _call(self, name: str, *arguments: object) -> Any:
        """None if the env lacks the method, or inherits it unwritten from `MultiAgentEnv`."""
        method = _method(self.simulator, name)
        with suppress(NotImplementedError):
            return None if method is None else method(*arguments)
        return None

    def _parameters(self, name: str) -> list[str]:
        method = _method(self.simulator, name)
        return list(inspect.signature(method).parameters) if method else []

    def reset(self, seed: int | None = None, options: ResetOptions = None) -> Sequence[Any]:
        """Start an episode, and return each agent's observation."""
        seed = None if seed is None else short_seed(seed)
        if self.is_gymnasium:
            return self.simulator.reset(seed=seed, options=options)[0]
        given: dict[str, object] = {} if options is None else {"options": options}
        if seed is not None and "seed" in self._parameters("reset"):
            given["seed"] = seed
        elif seed is not None and self._parameters("seed"):  # StarCraft's only returns its seed.
            self._call("seed", seed)
        self.simulator.reset(**given)
        return self._call("get_obs")

    def step(self, actions: list[int]) -> tuple[Sequence[Any], Any, bool, bool, Any]:
        """Returns each agent's observation, the reward, `terminated`, `truncated` and the info."""
        match self.simulator.step(tuple(actions) if self.is_gymnasium else actions):
            case (reward, ended, info):
                seen = self._call("get_obs")
                cut = False
            case (seen, reward, ended, cut, info):
                seen = seen if self.is_gymnasium else self._call("get_obs")
            case other:
                raise SimulatorError(
                    f"the env's step() returned {other!r:.80}; expected (reward, terminated, info)"
                    " or (observations, reward, terminated, truncated, info). Wrap it to return"
                    " one of those."
                )
        # With one flag per agent, the episode ends with the last agent.
        done = bool(np.all(np.logical_or(ended, cut)))
        timed_out = isinstance(info, Mapping) and bool(info.get("episode_limit"))
        terminated = bool(np.all(ended)) and not timed_out
        return seen, reward, terminated, done and not terminated, info

    def available_actions(self) -> Any:
        """One mask per agent."""
        for_all, for_one = _MASK_METHODS
        masks = self._call(for_all)
        if masks is not None:
            return masks
        self.mask_method = for_one
        return [self._call(for_one, agent) for agent in range(len(self.action_counts))]

    def state(self) -> Any:
        """The global state; None if the env has none."""
        return self._call("get_state")
