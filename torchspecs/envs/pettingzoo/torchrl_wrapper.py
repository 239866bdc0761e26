"""Adds to TorchRL's own PettingZoo wrapper what masks need of it."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical
from torchrl.envs import PettingZooWrapper

from torchspecs._pickling import PickledWhole
from torchspecs.actions.groups import groups_of, mask_spec
from torchspecs.envs.native_masks import find_source, offered_mask, stack_masks


class WithActiveAgents(PickledWhole, PettingZooWrapper):
    """Writes `(group, "active")`, keeps the masks of a last step, and retires dead agents."""

    @property
    def turn_based(self) -> bool:
        """Whether one agent acts at a time."""
        return not self.parallel

    @property
    def simulators(self) -> list[Any]:
        """The PettingZoo env inside."""
        return [self._env]

    def _update_action_mask(
        self, td: TensorDictBase, observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        # TorchRL's version also puts the mask on the action spec, where it outlives its state.
        for name, agents in self.group_map.items():
            if (masks := td.get((name, "action_mask"), None)) is None:
                continue
            masks.fill_(True)
            for seat, agent in enumerate(agents):
                seen, info = observations.get(agent), infos.get(agent, {})
                if source := find_source(seen, info, has_method=False):
                    mask = offered_mask(source, None, seen, info, done=True)
                    row = stack_masks([mask], source, self._action_groups[name].parts)[0]
                    if row.any() or self.parallel or agent == self._env.agent_selection:
                        masks[seat] = torch.from_numpy(row)
        return _without_masks(observations), _without_masks(infos)

    def _step_aec(self, tensordict: TensorDictBase) -> tuple[dict[Any, Any], ...]:
        simulator = self._env
        # The simulator's own dicts lose an agent as it is retired.
        seen, *others = (dict(values) for values in super()._step_aec(tensordict))
        present = list(simulator.agents)
        out = [a for a in present if simulator.terminations[a] or simulator.truncations[a]]
        if len(out) < len(present) and simulator.agent_selection in out:
            for _ in out:
                if simulator.agent_selection in out:
                    simulator.step(None)
            seen[simulator.agent_selection] = simulator.observe(simulator.agent_selection)
        return {agent: seen[agent] for agent in present}, *others

    def _with_active(self, td: TensorDictBase, before: list[Any]) -> TensorDictBase:
        finished = bool(td.get("done").any())
        acting = [*self._env.agents, *before] if self.parallel else [self._env.agent_selection]
        for name, agents in self.group_map.items():
            listed = torch.tensor([agent in acting for agent in agents], device=self.device)
            # A truncated env still says who would have acted, for the targets that bootstrap.
            out = td.get((name, "terminated" if finished else "done")).squeeze(-1)
            td.set((name, "active"), listed & ~out)
        return td

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        return self._with_active(super()._reset(tensordict, **kwargs), [])

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        before = list(self._env.agents)
        return self._with_active(super()._step(tensordict), before)


def _without_masks(by_agent: Mapping[Any, Any]) -> dict[Any, Any]:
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


def with_active_agents(env: PettingZooWrapper) -> WithActiveAgents:
    """A twin of `env` on the same simulator, with its groups, keys and encodings."""
    if isinstance(env, WithActiveAgents):
        return env
    cls: type = type(env)
    twin: Any = object.__new__(_extended(cls))
    vars(twin).update(vars(env), _cache={})
    vars(twin).update(_input_spec=env.input_spec.clone(), _output_spec=env.output_spec.clone())
    twin._action_groups = groups_of(env)
    actions, observations = env.full_action_spec.clone(), env.observation_spec.clone()
    for leaf in actions.values(True, True):
        if getattr(leaf, "mask", None) is not None:
            leaf.update_mask(None)
    for name, agents in env.group_map.items():
        group = twin._action_groups[name]
        observations[name, "active"] = Categorical(2, (len(agents),), env.device, torch.bool)
        if group.branches:
            observations[group.mask_key] = mask_spec([group], env.device)[group.mask_key]
    twin.full_action_spec, twin.observation_spec = actions, observations
    for cached in ("cached_reset_output_zero", "cached_step_output_zero"):
        setattr(twin, cached, getattr(env, cached).clone().update(observations.zero()))
    return twin
