"""Guards the PettingZoo wrappers that are inside TorchRL's own."""

from torchspecs.envs.choices import parts_in
from torchspecs.envs.wrapper_guard import GuardSettings, Member, WrapperGuard
from torchspecs.simulators.gym.layers import has_safe_repeats, layers_of
from torchspecs.torchrl.internals.envs import WithActiveAgents, replace_simulator, wrapped_simulator


def guard_own_masks(env: WithActiveAgents) -> None:
    """Guard the masks that were found in the simulator, before any rule is known."""
    is_safe = has_safe_repeats([env, *layers_of(wrapped_simulator(env))])
    guard_torchrl_wrapper(env, GuardSettings(own_mask=True, rule=False, repeats_are_safe=is_safe))


def guard_torchrl_wrapper(env: WithActiveAgents, settings: GuardSettings) -> None:
    """Stop any illegal action that a wrapper of the simulator sends by itself."""
    simulator = wrapped_simulator(env)
    natives = env.mask_reader.natives
    members = {
        agent: Member(natives.get(name), index, parts_in(simulator.action_space(agent)))
        for name, agents in env.group_map.items()
        for index, agent in enumerate(agents)
        if settings.own_mask or settings.rule
    }
    (guarded,) = WrapperGuard([simulator], members, settings).guarded([simulator])
    replace_simulator(env, guarded)
