"""Tries out wrappers that run in another process, on a copy of their env in this one."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from copy import deepcopy
from itertools import count

import numpy as np
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from torchspecs._random import random_states_kept
from torchspecs.envs.choices import action_with, parts_in
from torchspecs.envs.wrapper_guard import GuardSettings, Member, WrapperGuard, may_send_others
from torchspecs.errors import IllegalActionError, SetupError
from torchspecs.masks.discovery.places import ABSENT, member
from torchspecs.masks.discovery.search import Source
from torchspecs.masks.layouts import branches_of
from torchspecs.simulators.gym.layers import layers_of

_STEPS = 100
# A wrapper may step until a state that never comes, if the simulator stands still.
_MOST_STILL_STEPS = 20 * _STEPS


def try_out_workers(vector: VectorEnv, agent: Member, settings: GuardSettings) -> None:
    """Raise if a wrapper in the first env of an AsyncVectorEnv gets past the mask."""
    core = vector.unwrapped
    if isinstance(core, AsyncVectorEnv) and _has_unknown_wrapper(core):
        with random_states_kept(core), closing(core.env_fns[0]()) as env:
            _try_out(env, agent, settings)


def try_out_repeats(env: object) -> None:
    """Raise if a wrapper of a spare env repeats an action. Its simulator is not stepped."""
    if isinstance(env, Env) and _has_unknown_wrapper(env):
        agent = Member(None, 0, parts_in(env.action_space))
        with random_states_kept(env):
            _try_out(env, agent, GuardSettings(own_mask=False, rule=True, repeats_are_safe=False))


def _has_unknown_wrapper(env: object) -> bool:
    wrappers = (layer for layer in layers_of(env) if isinstance(layer, Env))
    return any("env" in vars(layer) and may_send_others(layer) for layer in wrappers)


def _try_out(env: Env, agent: Member, settings: GuardSettings) -> None:
    source = agent.native.source_of(0) if agent.native and settings.own_mask else None
    if source and not source.place.is_entry and member(env, source.place.name) is ABSENT:
        source = None  # It is the whole batch's.
    # As under a rule, since no later repeat in the workers can be held against a mask.
    strict = settings._replace(own_mask=source is not None, rule=True)
    (guarded,) = WrapperGuard([env], {None: agent}, strict).guarded([env])
    try:
        # With no mask to go by, a random action could be illegal.
        with nullcontext() if source else _standing_still(env.unwrapped):
            _play(env, guarded, agent, source)
    except (IllegalActionError, SetupError) as error:
        raise SetupError(f"in a trial on a copy of a worker's env, {error}") from None
    except Exception:  # The workers will tell of a fault of the env's, if it is a real one.
        return


def _play(env: Env, guarded: Env, agent: Member, source: Source | None) -> None:
    random = np.random.default_rng(0)
    sizes = branches_of(agent.parts)
    observation, info = guarded.reset(seed=0)
    for _ in range(_STEPS):
        allowed = np.ones(sum(sizes), bool)
        if source:
            allowed = source.reader.read([source.place.read(observation, info, env)])[0]
        action = action_with(agent.parts, _draw(allowed, sizes, random))
        observation, _, ended, cut, info = guarded.step(action)
        if ended or cut:
            observation, info = guarded.reset()


def _draw(allowed: np.ndarray, sizes: tuple[int, ...], random: np.random.Generator) -> list[int]:
    if allowed.ndim > 1:
        return random.choice(np.argwhere(allowed)).tolist()
    masks = np.split(allowed, np.cumsum(sizes)[:-1]) if sizes else []
    return [int(random.choice(np.flatnonzero(mask))) if mask.any() else 0 for mask in masks]


@contextmanager
def _standing_still(core: Env) -> Iterator[None]:
    """Within the block, a step of the simulator shows a first state, and does nothing."""
    observation, info = core.reset()
    steps = count()

    def step(action: object) -> tuple[object, float, bool, bool, object]:
        if next(steps) > _MOST_STILL_STEPS:
            raise TimeoutError
        return deepcopy(observation), 0.0, False, False, deepcopy(info)

    vars(core)["step"] = step
    try:
        yield
    finally:
        del vars(core)["step"]
