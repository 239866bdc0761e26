"""Reads each group's `NativeForm` off the simulator under a TorchRL env."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from gymnasium import spaces
from torchrl.envs import EnvBase

from torchspecs.envs.adapter import Adapter
from torchspecs.envs.deaths import pays_the_dead
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.simulation import Simulation
from torchspecs.spec.groups import Group, groups_of
from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.parts import ActionPart

# StepCounter and RewardSum list theirs in the state spec too.
_COUNTERS = {"step_count", "episode_reward"}
_SHARED = {*_COUNTERS, "info", "is_init"}


def simulator_forms(env: EnvBase) -> dict[str, NativeForm]:
    """Each group's form, as far as the simulator shows it."""
    simulation = simulation_of(env)
    paid = bool(pays_the_dead(env))
    return {
        name: _form(simulation, group)._replace(
            own_names=_own_names(env, group), pays_the_dead=paid
        )
        for name, group in groups_of(env).items()
    }


def _form(simulation: Simulation, group: Group) -> NativeForm:
    agents = (simulation.group_map or {}).get(group.name, [])
    form = NativeForm(tuple(map(str, agents)), team=simulation.teams.get(group.name))
    form = form._replace(takes_turns=bool(simulation.turn_based))
    native = simulation.native_masks.get(group.name)
    if native:
        form = form._replace(source=native.found.source, form=native.request.mask_form)
        sources = map(native.source_of, range(len(agents) or 1))
        source = next(filter(None, sources), None)
        if source:
            form = form.read_by(source.reader)
    if not isinstance(simulation, Adapter) or group.name not in simulation.groups:
        return form
    parts = simulation.groups[group.name].actions.parts
    # A transform may have given the env other actions than its simulator has.
    if _sizes(parts) == _sizes(group.parts):
        form = form._replace(parts=parts)
    space = _observation_space(simulation.simulator, agents)
    root = () if isinstance(space, spaces.Dict) else ("observation",)
    return form._replace(starts=dict(_starts(space, root)))


def _sizes(parts: tuple[ActionPart, ...]) -> list[object]:
    return [(part.shape, part.branches) for part in parts]


def _observation_space(simulator: object, agents: Sequence[Hashable]) -> object:
    space = getattr(simulator, "single_observation_space", None)
    if space is None:
        space = getattr(simulator, "observation_space", None)
    if callable(space) and agents and hasattr(simulator, "possible_agents"):
        return space(agents[0])
    return space


def _starts(space: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for step, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _starts(child, (*path, str(step)))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        yield path, np.asarray(space.start).tolist()


def _own_names(env: EnvBase, group: Group) -> tuple[str, ...]:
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
