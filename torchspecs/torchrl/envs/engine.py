"""`env_of`: any TorchRL env as an `Env`."""

from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import StackedComposite
from torchrl.envs import EnvBase, SerialEnv

from torchspecs.envs.base import Env, Layered
from torchspecs.envs.collect import done_envs
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.envs.adapter_env import AdapterEnv
from torchspecs.torchrl.envs.wrapped import WrappedEnv
from torchspecs.torchrl.internals.core import steps_as
from torchspecs.torchrl.internals.envs import Workers


def env_of(env: EnvBase, *, shows_endings: bool = False) -> Env:
    """What steps `env` at the least cost. `env` itself can go on from wherever that leaves it.

    Args:
        env: If it is made of adapters and layers alone, those are the result.
        shows_endings: Keep every simulator in its last state until `reset`, so that it can be
            drawn. Otherwise TorchRL may reset its own within the step.
    """
    return _unwrapped(env) or SteppedByTorchRL(env, resets_in_step=not shows_endings)


def _unwrapped(env: EnvBase) -> Env | None:
    if isinstance(env, AdapterEnv):
        return env.adapter if env.is_plain() else None
    if isinstance(env, WrappedEnv) and steps_as(env, WrappedEnv):
        layers = env.own_layers()
        inner = None if layers is None else _unwrapped(env.base_env)
        if layers is None or inner is None:
            return None
        for layer in layers:
            layer.attach(env)
            inner = Layered(inner, layer)
        return inner
    if isinstance(env, SerialEnv) and _is_plain_batch(env):
        workers = Workers(env).started()
        unwrapped = [one for one in map(_unwrapped, workers) if one is not None]
        return Serial(unwrapped, env.action_keys) if len(unwrapped) == len(workers) else None
    return None


def _is_plain_batch(env: SerialEnv) -> bool:
    """Whether the workers are alike, on the CPU, and no batches themselves."""
    are_alike = not isinstance(env.observation_spec, StackedComposite)
    on_cpu = env.device == torch.device("cpu")
    return are_alike and on_cpu and env.ndim == 1 and steps_as(env, SerialEnv)


class Serial:
    """Unbatched envs as one batch. Each keeps its layers, whose rules may hold its simulator."""

    def __init__(self, workers: Sequence[Env], action_keys: Sequence[Key]) -> None:
        self.batch_size = (len(workers),)
        self.transient_keys = workers[0].transient_keys
        self._workers = workers
        self._action_keys = action_keys
        self._newest: dict[int, Batch] = {}

    def reset(self, which: Tensor | None = None, **keywords: object) -> Batch:
        own = keywords.pop("list_of_kwargs", None) or [{}] * len(self._workers)
        assert isinstance(own, Sequence)
        count = len(self._workers)
        for env in range(count) if which is None else which.nonzero().flatten().tolist():
            first = self._workers[env].reset(None, **keywords, **own[env])
            self._newest[env] = first
        # Before the first full reset, the others have no state of their own.
        return _stacked([self._newest.get(env, first) for env in range(count)], first)

    def step(self, actions: Batch) -> Batch:
        rows = {key: actions[key].unbind() for key in self._action_keys if key in actions}
        for env, worker in enumerate(self._workers):
            own = {key: values[env] for key, values in rows.items()}
            self._newest[env] = worker.step(Batch(own, (), actions.agent_axes))
        states = [self._newest[env] for env in range(len(self._workers))]
        return _stacked(states, states[0])


def _stacked(states: Sequence[Batch], like: Batch) -> Batch:
    """The entries that `like` has: a state after a step has rewards, and a first one has none."""
    entries = {key: torch.stack([state[key] for state in states]) for key in like}
    return Batch(entries, (len(states),), like.agent_axes)


class SteppedByTorchRL:
    """A TorchRL env with parts that are not ours, driven by its own methods.

    Args:
        resets_in_step: Use `step_and_maybe_reset`, as a collector does. It saves a `ParallelEnv` a
            round trip, and is the only way that knows of simulators that reset themselves.
    """

    def __init__(self, env: EnvBase, *, resets_in_step: bool) -> None:
        self.batch_size = tuple(env.batch_size)
        # TorchRL hands only these on from a step's result.
        self._handed_on = {*env.observation_keys, *env.done_keys}
        self._handed_on.update(key for key in env.reward_keys if key in env.state_keys)
        self.transient_keys: set[Key] = set(env.reward_keys) - self._handed_on
        self._env = env
        self._resets_in_step = resets_in_step
        # What TorchRL carries on from the last call, and the envs that were done in it.
        self._carried: TensorDictBase | None = None
        self._done: Tensor | None = None
        self._own_keys: list[Key] = []

    def reset(self, which: Tensor | None = None, **keywords: object) -> Batch:
        if which is None or self._carried is None:
            self._carried = self._env.reset(**keywords)
            self._own_keys = list(as_batch(self._carried))
        elif keywords or self._done is None or not which.equal(self._done):
            self._carried = self._env.reset(self._carried.update(self._marks(which)), **keywords)
        elif not self._resets_in_step:
            self._carried = self._env.maybe_reset(self._carried)
        self._done = None
        # After a reset of all envs, TorchRL still holds what the policy wrote.
        return _copied(self._carried).select(self._own_keys)

    def step(self, actions: Batch) -> Batch:
        # A copy, since a stateless env may write into the tensors that it is passed.
        td = as_tensordict(_cloned(actions))
        if self._resets_in_step:
            stepped, self._carried = self._env.step_and_maybe_reset(td)
        else:
            stepped = self._env.step(td)
            self._carried = self._env.step_mdp(stepped)
        following = _copied(stepped.get("next"))
        self.transient_keys.update(following.keys() - actions.keys() - self._handed_on)
        self._done = done_envs(following)
        return following

    def _marks(self, which: Tensor) -> Mapping[Key, Tensor]:
        """`which` as the "_reset" beside each done flag."""
        marks = {}
        for key in self._env.reset_keys:
            shape = self._env.full_done_spec[(*as_path(key)[:-1], "done")].shape
            marks[key] = which.reshape(which.shape + (1,) * (len(shape) - which.ndim)).expand(shape)
        return marks


def _copied(td: TensorDictBase) -> Batch:
    """The env may refill its own tensors."""
    return _cloned(as_batch(td))


def _cloned(batch: Batch) -> Batch:
    """A tensordict's own `clone` takes twice as long."""
    return batch.map(lambda value: value.clone(), batch.batch_size)
