"""Tells an env's own observations from TorchRL's bookkeeping of the same name."""

from gymnasium import spaces
from torchrl.envs import EnvBase

from torchspecs.envs.adapter import Adapter
from torchspecs.envs.registry import simulation_of
from torchspecs.spec.groups import Group

# StepCounter and RewardSum list theirs in the state spec too.
_COUNTERS = {"step_count", "episode_reward"}
_SHARED = {*_COUNTERS, "info", "is_init"}


def own_names(env: EnvBase, group: Group) -> tuple[str, ...]:
    """The group's observations that are named like bookkeeping, and are the env's own."""
    present = {name for name in _SHARED if group.key(name) in env.observation_spec.keys(True)}
    if not present:
        return ()
    simulation = simulation_of(env)
    space = getattr(simulation.gym_env, "observation_space", None)
    if isinstance(simulation, Adapter):
        declared = simulation.observation_names(group.name)
    else:
        declared = _COUNTERS | set(space.keys() if isinstance(space, spaces.Dict) else ())
    carried = env.full_state_spec.keys(True)
    return tuple(sorted(name for name in present & declared if group.key(name) not in carried))
