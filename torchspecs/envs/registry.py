"""Finds the adapter that turns an env into a plain TorchRL env with its native mask."""

import importlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torchrl.envs import EnvBase, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from torchspecs.actions.groups import as_path
from torchspecs.errors import SetupError

# A class of the env, or the package that defines one, and the module whose `adapt` takes it.
_ADAPTERS = {
    "torchrl.envs.libs.gym.GymWrapper": "gym.torchrl_wrapper",
    "torchrl.envs.libs.pettingzoo.PettingZooWrapper": "pettingzoo.adapt",
    "torchrl.envs.libs.unity_mlagents.UnityMLAgentsWrapper": "unity.adapter",
    "gymnasium.vector.vector_env.VectorEnv": "gym.vector",
    "smarts": "smarts.adapter",
    "gymnasium.core.Env": "gym.plain",
    "pettingzoo": "pettingzoo.adapt",
    "vmas": "vmas.adapter",
    "mlagents_envs": "unity.adapter",
}


def to_torchrl(env: Any) -> EnvBase:
    """Return `env` as a TorchRL env that has its native mask, if any, beside its action."""
    if isinstance(env, TransformedEnv):
        return _with_adapted_base(env)
    if isinstance(env, BatchedEnvBase):
        return _with_adapted_workers(env)
    # A wrapper's own class may say nothing of the simulator inside it.
    classes = [*type(env).__mro__, *type(getattr(env, "unwrapped", None)).__mro__]
    if isinstance(env, EnvBase):
        classes = [cls for cls in type(env).__mro__ if cls.__module__.startswith("torchrl.")]
    names = {f"{cls.__module__}.{cls.__name__}" for cls in classes}
    names |= {cls.__module__.partition(".")[0] for cls in classes}
    for name, module in _ADAPTERS.items():
        if name in names:
            adapter = importlib.import_module(f"torchspecs.envs.{module}")
            return adapter.adapt(env)
    if isinstance(env, EnvBase):
        return env
    advice = " For a task id, use ts.make." if isinstance(env, str) else ""
    raise SetupError(
        f"got {env!r:.60}, a {type(env).__name__}; expected a TorchRL, Gymnasium, PettingZoo, VMAS,"
        f" ML-Agents or SMARTS env.{advice}"
    )


def _with_adapted_base(env: TransformedEnv) -> EnvBase:
    if type(env) is not TransformedEnv:
        return env
    base = to_torchrl(env.base_env)
    if base is env.base_env:
        env.empty_cache()  # The base may have gained a mask spec.
        return env
    return TransformedEnv(base, env.transform.clone(), auto_unwrap=False)


def _with_adapted_workers(env: BatchedEnvBase) -> EnvBase:
    """Rebuild a serial or parallel env if its workers drop a native mask."""
    known = set(env.observation_spec.keys(True, True))
    names = {as_path(key)[-1] for key in known}
    # "mask" is how TorchRL's PettingZoo wrapper says who acts; its adapter adds "active".
    if "action_mask" in names and ("active" in names or "mask" not in names):
        return env
    probe = to_torchrl(env.create_env_fn[0](**env.create_env_kwargs[0]))
    gained = set(probe.observation_spec.keys(True, True)) - known
    probe.close(raise_if_closed=False)
    if not gained:
        return env
    if not env.is_closed:
        warnings.warn(
            "The workers drop their native action mask, so with_mask starts new ones. Seed the env"
            " that it returns, or call it before the first reset.",
            stacklevel=4,
        )
    return rebuilt(env, to_torchrl)


def rebuilt(batch: BatchedEnvBase, change: Callable[[EnvBase], EnvBase]) -> EnvBase:
    """A batch with the same settings, whose workers each apply `change` to their env."""
    creators = {id(create): partial(_changed, change, create) for create in batch.create_env_fn}
    options = {"use_buffers": batch._use_buffers, "num_sub_threads": batch.num_sub_threads}
    if batch._mp_start_method is not None:
        options["mp_start_method"] = batch._mp_start_method
    return type(batch)(
        batch.num_workers,
        [creators[id(create)] for create in batch.create_env_fn],
        create_env_kwargs=batch.create_env_kwargs,
        device=batch.device,
        **options,
    )


def _changed(
    change: Callable[[EnvBase], EnvBase], create: Callable[..., EnvBase], /, **kwargs: Any
) -> EnvBase:
    return change(create(**kwargs))
