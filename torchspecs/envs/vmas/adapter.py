"""A VMAS simulator as a TorchRL env, under the same keys as in TorchRL's own wrapper."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchspecs._arguments import checked_seed
from torchspecs._pickling import PickledWhole
from torchspecs.actions.spec import ActionSpec
from torchspecs.envs.grouping import group_by_role


class Vmas(PickledWhole, EnvBase):
    """Differs from TorchRL's wrapper in three ways.

    Running out of steps is a truncation, so that learners bootstrap from it. Each env has its own
    random stream, where VMAS shares one in a process. Agents whose spaces differ are never put in
    one group.
    """

    def __init__(self, simulator: Any) -> None:
        super().__init__(
            device=simulator.device, batch_size=(simulator.num_envs,), allow_done_after_reset=True
        )
        self.simulator = simulator
        self._random_state = list(simulator.vmas_random_state)
        agents = simulator.agents
        actions = [_action_spec(simulator.get_agent_action_space(agent)) for agent in agents]
        with self._own_random_stream():
            entries = self._entries(*self._sense())
        shapes = [sorted((str(key), value.shape) for key, value in e.items()) for e in entries]
        kinds = list(zip(actions, shapes, strict=True))
        self._members = group_by_role([agent.name for agent in agents], kinds)
        self.group_map = {g: [agents[i].name for i in some] for g, some in self._members.items()}
        self._make_specs(actions, entries)
        self.is_closed = False

    def _make_specs(self, actions: list[ActionSpec], entries: list[dict[Any, Tensor]]) -> None:
        def by_group(one_agent: Any) -> Composite:
            members = self._members.items()
            groups = {
                name: Composite(one_agent(some[0])).expand(len(some)) for name, some in members
            }
            return Composite(groups).expand(self.batch_size).to(self.device)

        self.observation_spec = by_group(
            lambda i: {k: Unbounded(v.shape[1:], dtype=v.dtype) for k, v in entries[i].items()}
        )
        self.full_action_spec = by_group(lambda i: {"action": actions[i].to_torchrl()})
        self.full_reward_spec = by_group(
            lambda _: {"reward": Unbounded(torch.Size([1]), dtype=torch.float32)}
        )
        flag = Categorical(2, torch.Size([*self.batch_size, 1]), self.device, torch.bool)
        flags = {name: flag.clone() for name in ("done", "terminated", "truncated")}
        self.full_done_spec = Composite(flags, shape=self.batch_size, device=self.device)

    @property
    def scenario(self) -> Any:
        """The VMAS scenario, for rules that read the world."""
        return self.simulator.scenario

    @contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        shared = self.simulator.vmas_random_state
        others = list(shared)
        shared[:] = self._random_state
        try:
            yield
        finally:
            self._random_state, shared[:] = list(shared), others

    def _set_seed(self, seed: int | None) -> None:
        with self._own_random_stream():
            self.simulator.seed(None if seed is None else checked_seed(seed))

    def _sense(self) -> Any:
        return self.simulator.get_from_scenario(
            get_observations=True, get_rewards=False, get_infos=True, get_dones=False
        )

    def _entries(self, observations: Any, infos: Any) -> list[dict[Any, Tensor]]:
        """Each agent's tensors, `[num_envs, ...]`, by their key inside its group."""
        return [
            {
                **dict(_leaves(observation, ("observation",))),
                **{key: value.float() for key, value in _leaves(info, ("info",))},
            }
            for observation, info in zip(_listed(observations), _listed(infos), strict=True)
        ]

    def _tensordict(self, entries: list[dict[Any, Tensor]], ended: Tensor) -> TensorDictBase:
        limit = self.simulator.max_steps
        cut = torch.zeros_like(ended) if limit is None else self.simulator.steps >= limit
        flags = {"terminated": ended, "truncated": cut, "done": ended | cut}
        out: dict[str, Any] = {name: value.unsqueeze(-1) for name, value in flags.items()}
        for name, some in self._members.items():
            stacked = {
                key: torch.stack([entries[i][key] for i in some], 1) for key in entries[some[0]]
            }
            out[name] = TensorDict(stacked, (*self.batch_size, len(some)), device=self.device)
        return TensorDict(out, self.batch_size, device=self.device)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        marks = None if tensordict is None else tensordict.get("_reset", None)
        if kwargs.get("seed") is not None:
            self._set_seed(kwargs["seed"])
        with self._own_random_stream():
            if marks is None or marks.all():
                self.simulator.reset(return_observations=False)
            else:
                for index in marks.flatten().nonzero().flatten().tolist():
                    self.simulator.reset_at(index, return_observations=False)
            entries = self._entries(*self._sense())
        ended = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
        return self._tensordict(entries, ended)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions: list[Any] = [None] * len(self.simulator.agents)
        for name, some in self._members.items():
            for index, action in zip(some, tensordict.get((name, "action")).unbind(1), strict=True):
                actions[index] = action
        with self._own_random_stream():
            observations, rewards, *flags, infos = self.simulator.step(actions)
        entries = self._entries(observations, infos)
        for entry, reward in zip(entries, _listed(rewards), strict=True):
            entry["reward"] = reward.reshape(-1, 1).float()
        # A single flag mixes the scenario's own end with the step limit.
        mixed = len(flags) == 1 and self.simulator.max_steps is not None
        return self._tensordict(entries, self.scenario.done().clone() if mixed else flags[0])

    def render(self, mode: str = "rgb_array", **kwargs: Any) -> Any:
        """VMAS's picture of one env; by default the first, as an array."""
        return self.simulator.render(mode=mode, **kwargs)

    def to(self, device: Any) -> EnvBase:
        self.simulator.to(device)
        return super().to(device)


def _listed(values: Any) -> list[Any]:
    return list(values.values() if isinstance(values, Mapping) else values)


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, (*path, name))
    else:
        yield path[0] if len(path) == 1 else path, value.unsqueeze(-1) if value.ndim == 1 else value


def _action_spec(space: Any) -> ActionSpec:
    """Read a space of the old `gym` package, which VMAS uses."""
    if hasattr(space, "nvec"):
        return ActionSpec.of(spaces.MultiDiscrete(space.nvec))
    if hasattr(space, "n"):
        return ActionSpec.of(spaces.Discrete(int(space.n)))
    return ActionSpec.of(spaces.Box(np.float32(space.low), np.float32(space.high)))


def adapt(env: Any) -> Vmas:
    """A raw VMAS env, from `vmas.make_env`."""
    return Vmas(env)
