"""Envs that are TorchRL's already: a user's own, a wrapper, or a serial or parallel batch."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchspecs.envs.infos import Sink
from torchspecs.envs.registry import simulation_of, to_torchrl
from torchspecs.envs.simulation import Simulation
from torchspecs.spec.batch import as_path
from torchspecs.torchrl.internals.envs import Change, Workers, wrapped_simulator


class TorchRLEnv(Simulation):
    """Its simulator is what it wraps, or calls `simulator`; failing that, the env itself."""

    is_opaque = True

    def __init__(self, env: EnvBase) -> None:
        named = "simulator" in vars(env) or hasattr(type(env), "simulator")
        simulator = env.simulator if named else wrapped_simulator(env)
        super().__init__([simulator], env.batch_size.numel(), type(env).__name__)
        self._env = env
        group_map = getattr(env, "group_map", None)
        self.group_map = group_map if isinstance(group_map, Mapping) else None
        self.turn_based = bool(vars(env).get("turn_based"))
        self.max_steps = getattr(simulator, "max_steps", None) if named else None

    def _renderers(self) -> list[Any]:
        return self.simulators if hasattr(self.simulator, "render_mode") else [self._env]


class TorchRLBatch(Simulation):
    """A `SerialEnv` or `ParallelEnv`."""

    workers: Workers

    def __init__(self, env: EnvBase) -> None:
        super().__init__([env], env.batch_size.numel(), type(env).__name__)
        self.workers = Workers(env)

    @classmethod
    def adapt(cls, env: EnvBase) -> EnvBase:
        """Rebuild the batch if its workers drop a native mask."""
        known = set(env.observation_spec.keys(True, True))
        workers = Workers(env)
        names = {as_path(key)[-1] for key in known}
        # "mask" is how TorchRL's PettingZoo wrapper says who acts; its adapter adds "active".
        if "action_mask" in names and ("active" in names or "mask" not in names):
            return env
        with workers.sample(to_torchrl) as worker:
            if known.issuperset(worker.observation_spec.keys(True, True)):
                return env
        return cls(env).rebuilt(to_torchrl)

    def rebuilt(self, change: Change) -> EnvBase:
        """A new batch, whose workers each apply `change`, which keeps their native mask."""
        if not self.simulator.is_closed:
            warnings.warn(
                "The workers drop their native action mask, so with_mask starts new ones. Seed the"
                " env that it returns, or call it before the first reset.",
                stacklevel=5,
            )
        return self.workers.rebuilt(change)

    @contextmanager
    def reading_infos(self, sink: Sink, first_env: int = 0) -> Iterator[None]:
        with ExitStack() as stack:
            for index, worker in enumerate(self.workers.started()):
                first = first_env + index * worker.batch_size.numel()
                stack.enter_context(simulation_of(worker).reading_infos(sink, first))
            yield

    def render_problem(self) -> str | None:
        if len(self.simulator.batch_size) > 1:
            return super().render_problem()
        with self.workers.sample() as worker:
            return simulation_of(worker).render_problem()

    def frames(self, envs: Sequence[int]) -> list[np.ndarray]:
        frames = self.simulator.render()
        return [frames[env] for env in envs]
