"""How long an env says that its episodes may be."""

from collections.abc import Iterator
from numbers import Integral

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torchrl.envs import EnvBase, StepCounter

from torchspecs._compat.time_limits import LIMIT_NAMES
from torchspecs.envs.registry import simulation_of
from torchspecs.masks.discovery.places import wrappers_of
from torchspecs.torchrl.envs.wrapped import transforms_in


def declared_step_limit(env: EnvBase) -> int:
    """The longest limit that any layer declares, which no episode outlasts; 0 if there is none."""
    return max((int(limit) for limit in _limits(env) if isinstance(limit, Integral)), default=0)


def _limits(env: EnvBase) -> Iterator[object]:
    simulation = simulation_of(env)
    yield simulation.max_steps
    for counter in transforms_in(env, StepCounter):
        yield counter.max_steps
    games = simulation.games()
    if simulation.workers and simulation.workers.running():
        yield from map(declared_step_limit, simulation.workers.running())
    elif simulation.workers:
        with simulation.workers.sample() as worker:
            yield declared_step_limit(worker)
    elif games is not None and games.spiel:
        yield games.spiel.max_game_length()
    else:
        for simulator in simulation.simulators:
            yield from _simulator_limits(simulator, in_turns=simulation.turn_based)


def _simulator_limits(simulator: object, *, in_turns: bool = False) -> Iterator[object]:
    for layer in wrappers_of(simulator):
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            for name in LIMIT_NAMES:
                if all(layer.call("has_wrapper_attr", name)):
                    yield from layer.get_attr(name)
            continue
        # A game in turns may count rounds, in each of which every player moves.
        moves = len(getattr(layer, "possible_agents", [None])) if in_turns else 1
        for name in LIMIT_NAMES:
            limit = getattr(layer, name, None)
            if isinstance(limit, Integral):
                yield int(limit) * moves
