"""Uses of the internals of TorchRL's env classes: its wrappers and its batches."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase, PettingZooWrapper, SerialEnv, Transform

from torchspecs._compat.relay import Relay
from torchspecs._compat.torch_modules import swapped
from torchspecs._pickling import PickledWhole

# The keywords that an env's metaclass takes for itself.
_METACLASS_KEYWORDS = {"auto_reset", "auto_reset_replace", "compile", "policy", "spec_locked"}


def constructor_of(create: Any) -> tuple[Callable[..., object], set[str]]:
    """A callable with the signature that an env's metaclass hides, and the keywords it adds."""
    if isinstance(create, partial):
        inner, extra = constructor_of(create.func)
        own = inspect.signature(inner).parameters
        keywords = {k: v for k, v in create.keywords.items() if k in own or k not in extra}
        return partial(inner, *create.args, **keywords), extra
    if not (isinstance(create, type) and issubclass(create, EnvBase)):
        return create, set()
    named = inspect.signature(type(create).__call__).parameters.values()
    extra = {one.name for one in named if one.default is not one.empty}
    return partial(inspect.getattr_static(create, "__init__"), None), _METACLASS_KEYWORDS | extra


def wrapped_simulator(env: EnvBase) -> Any:
    """What one of TorchRL's wrappers holds; any other env itself."""
    simulator = vars(env).get("_env", env)
    return simulator.relayed_env if isinstance(simulator, Relay) else simulator


def replace_simulator(wrapper: EnvBase, other: object) -> None:
    """Have one of TorchRL's wrappers reset and step `other`."""
    vars(wrapper)["_env"] = other


def simulator_replaced(wrapper: EnvBase, other: object) -> AbstractContextManager[None]:
    """Within the block, `wrapper` holds `other`."""
    return swapped([(vars(wrapper), "_env", other)])


def reset_info(wrapper: EnvBase) -> Any:
    """Reset the env in a `GymWrapper` and return its info, whichever Gym it is written for."""
    return wrapper._reset_output_transform(wrapper._env.reset())[1]


def overrides_inverse(transform: Transform) -> bool:
    """Whether a user's transform may rewrite actions without listing them in `in_keys_inv`."""
    methods = type(transform).inv, type(transform)._inv_call
    return not all(method.__module__.startswith(("torchrl.", "tensordict.")) for method in methods)


def after_reset(transform: Transform, state: TensorDictBase) -> TensorDictBase:
    """What one transform of an env makes of the result of a full reset."""
    return transform._reset(state.empty(), state)


Change = Callable[[EnvBase], EnvBase]


class Workers:
    """The workers of a `SerialEnv` or `ParallelEnv`."""

    def __init__(self, batch: EnvBase) -> None:
        self._batch = batch
        self.count = batch.num_workers

    def running(self) -> list[EnvBase]:
        """The envs of those that run in this process."""
        local = isinstance(self._batch, SerialEnv) and not self._batch.is_closed
        return self._batch._envs if local else []

    def rejoin_buffers(self) -> None:
        """Pickling cuts each worker's buffer off from the batch's, which makes resets stale."""
        batch = self._batch
        if self.running() and batch._use_buffers and not batch.share_individual_td:
            batch.shared_tensordicts = batch.shared_tensordict_parent.unbind(0)

    def started(self) -> list[EnvBase]:
        """`running`, after starting those of a serial env."""
        if isinstance(self._batch, SerialEnv) and self._batch.is_closed:
            self._batch.start()
        return self.running()

    @contextmanager
    def sample(self, change: Change = lambda env: env, index: int = 0) -> Iterator[EnvBase]:
        """A new env like that worker's, which may not have started or be out of reach."""
        env = change(self._batch.create_env_fn[index](**self._batch.create_env_kwargs[index]))
        try:
            yield env
        finally:
            env.close(raise_if_closed=False)

    def of_each_kind(self) -> list[int]:
        """The index of one worker for each factory and its arguments."""
        recipes = zip(self._batch.create_env_fn, self._batch.create_env_kwargs, strict=True)
        kinds = {(id(create), repr(kwargs)): at for at, (create, kwargs) in enumerate(recipes)}
        return list(kinds.values())

    def rebuilt(self, change: Change) -> EnvBase:
        """A batch with the same settings, whose workers each apply `change` to their env."""
        batch = self._batch
        creators = {id(create): partial(_changed, change, create) for create in batch.create_env_fn}
        options = {"use_buffers": batch._use_buffers, "num_sub_threads": batch.num_sub_threads}
        if batch._mp_start_method is not None:
            options["mp_start_method"] = batch._mp_start_method
        return type(batch)(
            batch.num_workers,
            [creators[id(create)] for create in batch.create_env_fn],
            create_env_kwargs=batch.create_env_kwargs,
            device=batch.device,
            **options,
        )


def _changed(change: Change, create: Callable[..., EnvBase], /, **kwargs: object) -> EnvBase:
    return change(create(**kwargs))


class WithActiveAgents(PickledWhole, PettingZooWrapper):
    """Writes `(group, "active")`, keeps the masks of a last step, and steps past dead agents."""

    def __del__(self) -> None:
        """The simulator is also the original wrapper's, which may still be in use."""

    @property
    def turn_based(self) -> bool:
        """Whether one agent acts at a time."""
        return not self.parallel

    @property
    def simulators(self) -> list[Any]:
        """The PettingZoo env inside."""
        return [wrapped_simulator(self)]

    def _update_action_mask(
        self,
        td: TensorDictBase,
        observations: Mapping[Hashable, object],
        infos: Mapping[Hashable, object],
    ) -> tuple[dict[Hashable, object], dict[Hashable, object]]:
        # TorchRL's version also puts the mask on the action spec, where it outlives its state.
        for name, agents in self.group_map.items():
            masks = td.get((name, "action_mask"), None)
            if masks is None:
                continue
            masks.fill_(True)
            for index, agent in enumerate(agents):
                state = observations.get(agent), infos.get(agent, {})
                row = self.mask_reader(wrapped_simulator(self), name, index, *state)
                if row is not None and (
                    row.any() or self.parallel or agent == self._env.agent_selection
                ):
                    masks[index] = torch.from_numpy(row)
        return _without_masks(observations), _without_masks(infos)

    def _step_aec(self, tensordict: TensorDictBase) -> tuple[dict[Hashable, object], ...]:
        simulator = self._env
        # The simulator's own dicts lose an agent once it has been stepped past.
        seen, *others = (dict(values) for values in super()._step_aec(tensordict))
        present = list(simulator.agents)
        out = [a for a in present if simulator.terminations[a] or simulator.truncations[a]]
        if len(out) < len(present) and simulator.agent_selection in out:
            for _ in out:
                if simulator.agent_selection in out:
                    simulator.step(None)
            seen[simulator.agent_selection] = simulator.observe(simulator.agent_selection)
        return {agent: seen[agent] for agent in present}, *others

    def _with_active(self, td: TensorDictBase, before: list[Hashable]) -> TensorDictBase:
        finished = bool(td.get("done").any())
        acting = [*self._env.agents, *before] if self.parallel else [self._env.agent_selection]
        for name, agents in self.group_map.items():
            listed = torch.tensor([agent in acting for agent in agents], device=self.device)
            # A truncated env still says who would have acted, for the targets that bootstrap.
            out = td.get((name, "terminated" if finished else "done")).squeeze(-1)
            td.set((name, "active"), listed & ~out)
        return td

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        return self._with_active(super()._reset(tensordict, **kwargs), [])

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        before = list(self._env.agents)
        return self._with_active(super()._step(tensordict), before)


def _without_masks(by_agent: Mapping[Hashable, object]) -> dict[Hashable, object]:
    return {
        agent: {key: item for key, item in value.items() if key != "action_mask"}
        if isinstance(value, Mapping)
        else value
        for agent, value in by_agent.items()
    }


@cache
def _extended(cls: type) -> type:
    """`cls` with our additions, so that a user's subclass keeps its own."""
    if cls is PettingZooWrapper:
        return WithActiveAgents
    return type(cls.__name__, (WithActiveAgents, cls), {})


def with_active_agents(
    env: PettingZooWrapper, observations: Composite, mask_reader: Callable[..., object]
) -> EnvBase:
    """A copy of `env` on the same simulator, with this observation spec.

    `mask_reader(simulator, group, index, observation, info)` gives an agent's mask, or None.
    """
    cls: type = type(env)
    copy: Any = object.__new__(_extended(cls))
    vars(copy).update(vars(env), _cache={}, mask_reader=mask_reader)
    vars(copy).update(_input_spec=env.input_spec.clone(), _output_spec=env.output_spec.clone())
    actions = env.full_action_spec.clone()
    for leaf in actions.values(True, True):
        if getattr(leaf, "mask", None) is not None:
            leaf.update_mask(None)
    copy.full_action_spec = actions
    copy.observation_spec = observations
    for cached in ("cached_reset_output_zero", "cached_step_output_zero"):
        setattr(copy, cached, getattr(env, cached).clone().update(observations.zero()))
    return copy
