"""Whether an env's global state may be given to its agents."""

from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of


def has_critic_only_state(env: EnvBase) -> bool:
    """Whether the root "state" is no observation, but what the simulator tells critics alone."""
    if "state" not in env.observation_spec.keys():
        return False
    simulation = simulation_of(env)
    if simulation.workers:
        with simulation.workers.sample() as worker:
            return has_critic_only_state(worker)
    return getattr(simulation, "state_is_for_critics", False)
