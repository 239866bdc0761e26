"""A global state that the simulator tells critics alone, and that takes time to build."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.torchrl.envs.wrapped import layers


@runtime_checkable
class _HasState(Protocol):
    state_use: bool | None
    root_spec: Composite | None

    def set_state_use(self, use: bool | None) -> None: ...


def has_critic_only_state(env: EnvBase) -> bool:
    """Whether the root "state" is no observation, but what the simulator tells critics alone."""
    if "state" not in env.observation_spec.keys():
        return False
    simulation = simulation_of(env)
    if simulation.workers:
        with simulation.workers.sample() as worker:
            return has_critic_only_state(worker)
    return isinstance(simulation, _HasState)


def use_global_state(env: EnvBase, use: bool | None) -> None:
    """Have `env` read such a state at any cost (True), never (False), or if it is small (None)."""
    simulation = simulation_of(env)
    if not isinstance(simulation, _HasState) or simulation.state_use is use:
        return
    before = simulation.root_spec
    simulation.set_state_use(use)
    after = simulation.root_spec
    if (before is None) == (after is None):
        return
    *wrappers, base = layers(env)
    observations = base.observation_spec.clone()
    if after is None:
        del observations["state"]
    else:
        observations.update(after.expand(base.batch_size).to(base.device))
    base.observation_spec = observations
    for wrapper in reversed(wrappers):
        wrapper.empty_cache()


@contextmanager
def global_state_kept(env: object) -> Iterator[None]:
    """Undo `use_global_state` after the block, if `env` is a TorchRL env."""
    simulation = simulation_of(env) if isinstance(env, EnvBase) else None
    if not isinstance(simulation, _HasState):
        yield
        return
    use = simulation.state_use
    try:
        yield
    finally:
        use_global_state(env, use)
