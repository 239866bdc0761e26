"""Finds the adapter of an env, and the simulators under a TorchRL env."""

import pkgutil
from typing import Any

from torchrl.envs import EnvBase, TransformedEnv

from torchspecs.envs.adapter import Adapter
from torchspecs.envs.adapter_env import AdapterEnv
from torchspecs.envs.simulation import Simulation
from torchspecs.errors import SetupError

# A class of the env, or the package that defines one, and the `Simulation` that takes it. The
# first match wins. Names, so that a simulator is imported only when it is used.
SIMULATORS = {
    "torchrl.envs.libs.gym.GymWrapper": ".gym.torchrl_wrapper:TorchRLGym",
    "torchrl.envs.libs.pettingzoo.PettingZooWrapper": ".pettingzoo.adapter:TorchRLZoo",
    "torchrl.envs.libs.unity_mlagents.UnityMLAgentsWrapper": ".unity.adapter:TorchRLUnity",
    "torchrl.envs.libs.vmas.VmasWrapper": ".vmas.adapter:TorchRLVmas",
    "rl4co.envs.common.base.RL4COEnvBase": ".rl4co.adapter:Rl4co",
    "jaxmarl.environments.smax.heuristic_enemy_smax_env.EnemySMAX": ".smax.adapter:Smax",
    "torchrl.envs.batched_envs.BatchedEnvBase": ".torchrl_envs:TorchRLBatch",
    "torchrl.envs.common.EnvBase": ".torchrl_envs:TorchRLEnv",
    "gymnasium.vector.vector_env.VectorEnv": ".gym.adapter:GymVector",
    "smarts": ".smarts.adapter:Smarts",
    "gymnasium.core.Env": ".gym.adapter:GymBatch",
    "pettingzoo": ".pettingzoo.adapter:PettingZooBatch",
    "vmas": ".vmas.adapter:Vmas",
    "mlagents_envs": ".unity.adapter:Unity",
}


def _kind_of(env: Any) -> Any:
    # A wrapper's own class may say nothing of the simulator inside it.
    inner = None if isinstance(env, EnvBase) else getattr(env, "unwrapped", None)
    classes = [*type(env).__mro__, *type(inner).__mro__]
    names = {f"{cls.__module__}.{cls.__name__}" for cls in classes}
    names |= {cls.__module__.partition(".")[0] for cls in classes}
    for name, kind in SIMULATORS.items():
        if name in names:
            return pkgutil.resolve_name(f"torchspecs.envs{kind}" if kind[0] == "." else kind)
    advice = " For a task id, use ts.make." if isinstance(env, str) else ""
    raise SetupError(
        f"got {env!r:.60}, a {type(env).__name__}; expected a TorchRL, Gymnasium, PettingZoo, VMAS,"
        f" ML-Agents or SMARTS env.{advice}"
    )


def to_torchrl(env: Any) -> EnvBase:
    """Return `env` as a TorchRL env that has its native mask, if any, beside its action."""
    if type(env) is not TransformedEnv:
        adapted = env if isinstance(env, Adapter) else _kind_of(env).adapt(env)
        return AdapterEnv(adapted) if isinstance(adapted, Adapter) else adapted
    base = to_torchrl(env.base_env)
    if base is env.base_env:
        env.empty_cache()  # The base may have gained a mask spec.
        return env
    return TransformedEnv(base, env.transform.clone(), auto_unwrap=False)


def batch_adapter(env: Any) -> Any:
    """The adapter class that makes a batch from a list of simulators like `env`, if any."""
    kind: Any = Simulation if isinstance(env, Adapter) else _kind_of(env)
    return kind if issubclass(kind, Adapter) and kind.takes_copies else None


def simulation_of(env: EnvBase) -> Simulation:
    """The simulators under `env` and all its transforms."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env.adapter if isinstance(env, AdapterEnv) else _kind_of(env)(env)
