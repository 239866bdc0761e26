"""Raw PettingZoo envs, one or many, as one TorchRL env."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Categorical
from torchrl.envs import EnvBase

from torchspecs._extras import require
from torchspecs._pickling import PickledWhole
from torchspecs.envs.codecs import ActionCodec, ObservationCodec
from torchspecs.envs.group_specs import FLAGS, set_group_specs
from torchspecs.envs.grouping import group_by_role
from torchspecs.envs.native_masks import MaskSource, find_source, offered_mask, stack_masks
from torchspecs.envs.pettingzoo.games import Agent, ParallelGame, TurnBasedGame
from torchspecs.errors import SetupError, SpecError


class _GroupRows:
    """One group's entries, as `[num_envs, n_agents, ...]` arrays."""

    def __init__(self, simulator: Any, agents: list[Agent], count: int) -> None:
        self.agents = agents
        self.observations = ObservationCodec(simulator.observation_space(agents[0]))
        self.actions = ActionCodec(simulator.action_space(agents[0]))
        self.spec = self.observations.spec()
        if "active" in self.spec.keys():
            raise SpecError(
                f"{agents[0]!r} has an observation named 'active', the key that says who acts."
                " Rename it."
            )
        if size := self.actions.action_spec.mask_size:
            self.spec["action_mask"] = Binary(size, dtype=torch.bool)
        self.spec["active"] = Categorical(2, dtype=torch.bool)
        # An agent that has yet to join has no observation; it gets one that is inside its spec.
        self._blank = {k: s.project(s.zero()).numpy() for k, s in self.spec.items(True, True)}
        self._shape = (count, len(agents))
        self.arrays = {k: np.zeros(self._shape + a.shape, a.dtype) for k, a in self._blank.items()}
        self.arrays.update({name: np.zeros((*self._shape, 1), bool) for name in FLAGS})
        self._masks: dict[MaskSource, dict[tuple[int, int], Any]] = {}
        self.clear(list(range(count)))

    def clear(self, envs: list[int]) -> None:
        """Forget the episodes of these envs."""
        for key, array in self.arrays.items():
            array[envs] = True if key == "action_mask" else self._blank.get(key, False)

    def open_masks(self, envs: list[int]) -> None:
        """Allow everything; those who act or go out then get their own masks."""
        if "action_mask" in self.arrays:
            self.arrays["action_mask"][envs] = True

    def store(self, at: tuple[int, int], observation: Any) -> None:
        """Keep one agent's observation."""
        for key, rows in self.observations.stack([observation]).items():
            self.arrays[key][at] = rows[0]

    def store_mask(self, at: tuple[int, int], mask: Any, source: MaskSource) -> None:
        """Keep one agent's mask, to be read along with the others."""
        self._masks.setdefault(source, {})[at] = copy(mask)

    def tensors(self) -> dict[Any, torch.Tensor]:
        """A copy of every entry."""
        while self._masks:
            source, masks = self._masks.popitem()
            stacked = stack_masks(list(masks.values()), source, self.actions.parts)
            self.arrays["action_mask"][tuple(zip(*masks, strict=True))] = stacked
        return {key: torch.from_numpy(array.copy()) for key, array in self.arrays.items()}


class PettingZooBatch(PickledWhole, EnvBase):
    """Steps PettingZoo envs in a loop, into arrays: one tensordict a step, not one an env.

    A step of a turn-based game is one move. An agent that waits keeps the observation of its last
    turn. An env is done once all its agents are, and never resets by itself.
    """

    def __init__(self, envs: Sequence[Any], *, batched: bool = True) -> None:
        super().__init__(device="cpu", batch_size=(len(envs),) if batched else ())
        first = envs[0]
        agents = list(getattr(first, "possible_agents", ()))
        if not agents:
            raise SpecError(
                f"the env {type(first.unwrapped).__name__} lists no `possible_agents`. Tensors need"
                " a row for each agent that may ever join, so set that attribute."
            )
        self.simulators = list(envs)
        self.turn_based = not isinstance(first, require("pettingzoo", "pettingzoo").ParallelEnv)
        self._games = [(TurnBasedGame if self.turn_based else ParallelGame)(env) for env in envs]
        kinds = [(first.observation_space(agent), first.action_space(agent)) for agent in agents]
        members = group_by_role([str(agent) for agent in agents], kinds)
        self.group_map = {name: [agents[i] for i in some] for name, some in members.items()}
        self._rows = {n: _GroupRows(first, some, len(envs)) for n, some in self.group_map.items()}
        self._seats = {
            agent: (rows, seat)
            for rows in self._rows.values()
            for seat, agent in enumerate(rows.agents)
        }
        self._sources: dict[Agent, MaskSource | None] = {}
        specs = {n: (len(r.agents), r.spec, r.actions.spec()) for n, r in self._rows.items()}
        set_group_specs(self, specs)
        self.is_closed = False

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            others = np.random.SeedSequence(seed).generate_state(len(self._games) - 1).tolist()
            for game, own in zip(self._games, [seed, *others], strict=True):
                game.seed = own

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> list[int]:
        marks = None if tensordict is None else tensordict.get(key, None)
        if marks is None:
            return list(range(len(self._games)))
        return marks.reshape(-1).nonzero().flatten().tolist()

    def _observe(self, env: int, agent: Agent, observation: Any, info: Any) -> None:
        rows, seat = self._seats[agent]
        game = self._games[env]
        acts = agent in game.acting
        if observation is None and not acts:
            return
        rows.store((env, seat), observation)
        if "action_mask" in rows.arrays and (acts or agent in game.ended):
            if acts and agent not in self._sources:
                self._sources[agent] = find_source(observation, info, has_method=False)
            source = self._sources[agent] if acts else find_source(observation, info, False)
            mask = offered_mask(source, None, observation, info, done=not acts)
            if source and mask is not None:
                rows.store_mask((env, seat), mask, source)

    def _tensordict(self, rewards: dict[_GroupRows, np.ndarray] | None = None) -> TensorDictBase:
        for rows in self._rows.values():
            for name in ("active", *FLAGS):
                rows.arrays[name].fill(False)
        for env, game in enumerate(self._games):
            for agent in game.acting:
                rows, seat = self._seats[agent]
                rows.arrays["active"][env, seat] = True
            for agent, flags in game.ended.items():
                rows, seat = self._seats[agent]
                for name, value in zip(FLAGS, (True, *flags), strict=True):
                    rows.arrays[name][env, seat] = value
        root = np.array([(any(game.flags), *game.flags) for game in self._games]).T.copy()
        out = dict(zip(FLAGS, torch.from_numpy(root).unsqueeze(-1), strict=True))
        for name, rows in self._rows.items():
            tensors = rows.tensors()
            if rewards:
                tensors["reward"] = torch.from_numpy(rewards[rows])
            out[name] = TensorDict(tensors, (len(self._games), len(rows.agents)), device="cpu")
        td = TensorDict(out, (len(self._games),), device="cpu")
        return (td if self.batch_size else td[0]).to(self.device)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        envs = self._chosen(tensordict, "_reset")
        self._set_seed(kwargs.get("seed"))
        for rows in self._rows.values():
            rows.clear(envs)
        for env in envs:
            self._games[env].reset(kwargs.get("options"), partial(self._observe, env))
        return self._tensordict()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        # A finished env stays as it ended, so that the others of a batch can play on.
        envs = [env for env in self._chosen(tensordict, "_step") if not any(self._games[env].flags)]
        if not all(self._games[env].acting for env in envs):
            raise SetupError("the env was stepped before its first reset. Call env.reset() first.")
        actions, rewards = {}, {}
        for name, rows in self._rows.items():
            actions[rows] = rows.actions.each(tensordict.get(name))
            rewards[rows] = np.zeros((len(self._games), len(rows.agents), 1), np.float32)
            rows.open_masks(envs)
        for env in envs:
            game, chosen = self._games[env], {}
            for agent in game.acting:
                rows, seat = self._seats[agent]
                chosen[agent] = actions[rows][env * len(rows.agents) + seat]
            for agent, reward in game.step(chosen, partial(self._observe, env)).items():
                if reward:
                    rows, seat = self._seats[agent]
                    rewards[rows][env, seat] = reward
        return self._tensordict(rewards)

    def render(self) -> Any:
        """What the first env renders."""
        return self.simulators[0].render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        for env in self.simulators:
            env.close()
        self.is_closed = True
