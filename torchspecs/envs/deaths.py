"""Whether an env's inactive agents are dead and still paid, or wait for their turn."""

from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.envs.foreign import TorchRLEnv
from torchspecs.torchrl.envs.wrapped import innermost


def pays_the_dead(env: EnvBase) -> bool | None:
    """None for a user's own TorchRL env that does not say, by an attribute of this name."""
    observed = env.observation_spec.keys(True, True)
    if not any(group.active_key in observed for group in groups_of(env).values()):
        return False
    simulation = simulation_of(env)
    if simulation.workers:
        with simulation.workers.sample() as worker:
            return pays_the_dead(worker)
    base = innermost(env)
    declared = vars(base).get("pays_the_dead", getattr(type(base), "pays_the_dead", None))
    if declared is not None:
        return bool(declared)
    is_own = type(simulation) is TorchRLEnv and not simulation.turn_based
    return None if is_own else simulation.pays_the_dead
