"""Finds the adapter of an env, and the simulators under a TorchRL env."""

import pkgutil
from typing import Any

from torchrl.envs import EnvBase, TransformedEnv

from torchspecs.envs.adapter import Adapter
from torchspecs.envs.simulation import Simulation
from torchspecs.errors import SetupError
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.simulators.gym.conversions import how_to_convert
from torchspecs.simulators.pettingzoo.guard import guard_own_masks
from torchspecs.simulators.smac.adapter import SmacBatch
from torchspecs.simulators.smac.interface import is_smac_style
from torchspecs.torchrl.envs.adapter_env import AdapterEnv
from torchspecs.torchrl.internals.envs import WithActiveAgents

# A class of the env, or the package that defines one, and the `Simulation` that takes it. The
# first match wins. Names, so that a simulator is imported only when it is used.
SIMULATORS = {
    "torchrl.envs.libs.gym.GymWrapper": ".simulators.gym.torchrl_wrapper:TorchRLGym",
    "torchrl.envs.libs.pettingzoo.PettingZooWrapper": ".simulators.pettingzoo.adapter:TorchRLZoo",
    "torchrl.envs.libs.unity_mlagents.UnityMLAgentsWrapper": (
        ".simulators.unity.adapter:TorchRLUnity"
    ),
    "torchrl.envs.libs.vmas.VmasWrapper": ".simulators.vmas.adapter:TorchRLVmas",
    "rl4co.envs.common.base.RL4COEnvBase": ".simulators.rl4co.adapter:Rl4co",
    "jaxmarl.environments.smax.heuristic_enemy_smax_env.EnemySMAX": ".simulators.smax.adapter:Smax",
    "torchrl.envs.libs.openspiel.OpenSpielWrapper": ".torchrl.envs.games:OpenSpiel",
    "torchrl.envs.custom.chess.ChessEnv": ".torchrl.envs.games:Chess",
    "torchrl.envs.batched_envs.BatchedEnvBase": ".torchrl.envs.foreign:TorchRLBatch",
    "torchrl.envs.common.EnvBase": ".torchrl.envs.foreign:TorchRLEnv",
    "envpool": ".simulators.envpool.adapter:Pool",
    "gymnasium.vector.vector_env.VectorEnv": ".simulators.gym.vector_kinds:AnyVector",
    "stable_baselines3.common.vec_env.dummy_vec_env.DummyVecEnv": ".simulators.gym.sb3:Sb3Batch",
    "smarts": ".simulators.smarts.adapter:Smarts",
    "gymnasium.core.Env": ".simulators.gym.adapter:GymBatch",
    "pettingzoo": ".simulators.pettingzoo.adapter:PettingZooBatch",
    "pyspiel.Game": ".simulators.openspiel.adapter:OpenSpielBatch",
    "vmas": ".simulators.vmas.adapter:Vmas",
    "mlagents_envs": ".simulators.unity.adapter:Unity",
}


def _kind_of(env: object) -> Any:
    # A wrapper's own class may say nothing of the simulator inside it.
    inner = None if isinstance(env, EnvBase) else getattr(env, "unwrapped", None)
    classes = [*type(env).__mro__, *type(inner).__mro__]
    names = {f"{cls.__module__}.{cls.__name__}" for cls in classes}
    names |= {cls.__module__.partition(".")[0] for cls in classes}
    known = next((name for name in SIMULATORS if name in names), None)
    # These have no class in common, only their methods.
    if known in (None, "gymnasium.core.Env") and is_smac_style(env):
        return SmacBatch
    if kind := SIMULATORS.get(known or ""):
        return pkgutil.resolve_name(f"torchspecs{kind}" if kind[0] == "." else kind)
    raise SetupError(
        f"got {env!r:.60}, a {type(env).__name__}; expected a TorchRL, Gymnasium, PettingZoo, VMAS,"
        " ML-Agents, SMARTS, EnvPool or SMAC-style env, or an OpenSpiel game."
        f"{how_to_convert(env, names)}"
    )


def to_torchrl(env: object, request: MaskRequest | None = None) -> EnvBase:
    """Return `env` as a TorchRL env that has its simulator's mask, if any, beside its action.

    With no `request`, an env that has been searched for its mask keeps what was found.
    """
    if isinstance(env, TransformedEnv):
        base = to_torchrl(env.base_env, request)
        if base is env.base_env:
            env.empty_cache()  # The base may have gained a mask spec.
        elif type(env) is TransformedEnv:
            return TransformedEnv(base, env.transform.clone(), auto_unwrap=False)
        return env
    adapted = env if isinstance(env, Adapter) else _kind_of(env).adapt(env)
    if isinstance(adapted, Adapter):
        adapted.borrowed |= adapted is not env
        adapted.find_masks(request)
        return AdapterEnv(adapted)
    if not isinstance(adapted, AdapterEnv):
        simulation_of(adapted).find_masks(request)
        if isinstance(adapted, WithActiveAgents) and adapted is not env:
            guard_own_masks(adapted)  # The workers of a batch get no with_mask of their own.
    elif any(native.is_due(request) for native in adapted.adapter.native_masks.values()):
        adapted.find_masks(request)
    return adapted


def batch_adapter(env: object) -> Any:
    """The adapter class that makes a batch from a list of simulators like `env`, if any."""
    kind: Any = Simulation if isinstance(env, Adapter) else _kind_of(env)
    return kind if issubclass(kind, Adapter) and kind.takes_copies else None


def simulation_of(env: EnvBase) -> Simulation:
    """The simulators under `env` and all its transforms."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env.adapter if isinstance(env, AdapterEnv) else _kind_of(env)(env)
