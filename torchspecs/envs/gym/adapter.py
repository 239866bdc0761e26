"""Gymnasium envs: plain ones, one or many, and vector envs in any autoreset mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from torchspecs._arguments import short_seed
from torchspecs._compat.gymnasium import plain_copies
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.codecs import Arrays
from torchspecs.envs.native_masks import find_source, has_mask_method, refuse_hidden_mask
from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import SetupError

_OTHER_MODE = "Create the vector env with autoreset_mode NEXT_STEP or DISABLED."


class GymBatch(Adapter):
    """Steps plain envs in a loop."""

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        self.gym_env = first = envs[0]
        source = find_source(*first.reset(), has_mask_method(first))
        if source is None:
            refuse_hidden_mask(first.unwrapped.observation_space)
        agent = AgentGroup((len(envs),), first.observation_space, first.action_space, mask=source)
        super().__init__(envs, {"": agent}, started=len(envs) == 1)

    def _reset(self, envs: list[int], seeds: list[int | None], options: Any) -> None:
        agent, observations = self.groups[""], []
        for env, seed in zip(envs, seeds, strict=True):
            simulator = self._simulators[env]
            observation, info = simulator.reset(seed=seed and short_seed(seed), options=options)
            agent.read_mask(env, observation, info, simulator)
            observations.append(observation)
        agent.observe(envs, observations)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        agent, results = self.groups[""], []
        chosen = agent.actions.each(actions[""])
        simulators, read_mask = self._simulators, agent.read_mask
        for env in envs:
            observation, reward, ended, cut, info = simulators[env].step(chosen[env])
            read_mask(env, observation, info, simulators[env], done=ended or cut)
            results.append((observation, float(reward), ended, cut))
        observations, rewards, *flags = zip(*results, strict=True)
        agent.observe(envs, observations)
        agent.pay(envs, rewards)
        agent.finish(envs, *flags)


class GymVector(Adapter):
    """Drives a vector env that can reset some of its envs, through `options["reset_mask"]`."""

    takes_copies = False
    no_partial_step = "a Gymnasium vector env steps all of them. Use ts.make(task, num_envs=n)."

    def __init__(self, env: Any) -> None:
        observations, info = env.reset()
        has_method = env.unwrapped.call("has_wrapper_attr", "action_masks")[0]
        self._source = find_source(observations, info, has_method)
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._resets_in_step = AutoresetMode(mode) == AutoresetMode.SAME_STEP
        if self._source == "method" and self._resets_in_step:
            raise SetupError(
                "in SAME_STEP mode an env resets before action_masks() can give its last mask."
                f" {_OTHER_MODE}"
            )
        spaces = env.single_observation_space, env.single_action_space
        # The method is called on all envs at once, and its results are passed on as infos.
        source = "info" if self._source == "method" else self._source
        self._agent = AgentGroup((env.num_envs,), *spaces, mask=source)
        super().__init__([env], {"": self._agent}, started=True)
        self._after_restart: Arrays = {}
        self._read(self.root.rows, observations, info)

    @classmethod
    def adapt(cls, env: Any) -> Adapter:
        """The quickest route that keeps terminal observations and masks."""
        if type(env) is SyncVectorEnv:
            return GymBatch(env.envs)
        if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return cls(env)
        # A natively vectorised env, such as CartPole's, cannot reset only some of its envs.
        return GymBatch(plain_copies(env))

    def _read(self, envs: list[int], observations: Any, info: Any, done: Any = None) -> None:
        rows = self._agent.observations.read_batch(observations, self.num_envs)
        self._agent.write(envs, {key: array[envs] for key, array in rows.items()})
        called = self.simulator.unwrapped.call("action_masks") if self._source == "method" else ()
        for env in envs if self._agent.mask_size else ():
            seen = _mask_entry(observations, env) if self._source == "observation" else None
            own = {"action_mask": called[env]} if called else _mask_entry(info, env)
            self._agent.read_mask(env, seen, own, done=done is not None and done[env])

    def reset(self, envs: list[int] | None = None, **kwargs: Any) -> ByGroup:
        self._agent.write(self.root.rows, self._after_restart)
        self._after_restart = {}
        return super().reset(envs, **kwargs)

    def _reset(self, envs: list[int], seeds: list[int | None], options: Any) -> None:
        if len(envs) < self.num_envs:
            options = {**(options or {}), "reset_mask": np.isin(self.root.rows, envs)}
        by_env = {env: seed and short_seed(seed) for env, seed in zip(envs, seeds, strict=True)}
        all_seeds = [by_env.get(env) for env in self.root.rows]
        self._read(envs, *self.simulator.reset(seed=all_seeds, options=options))

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        agent = self._agent
        observations, rewards, *flags, info = self.simulator.step(agent.actions.batch(actions[""]))
        done = np.logical_or(*flags)
        self._read(envs, observations, info, done)
        agent.pay(envs, rewards)
        agent.finish(envs, *flags)
        finished = np.flatnonzero(done).tolist() if self._resets_in_step else []
        self.restarted, self._after_restart = set(finished), {}
        if finished:  # Show their last state now, and keep their new one for the reset.
            self._after_restart = agent.read(reward=False)
            del self._after_restart["done"]
            agent.observe(finished, [info["final_obs"][env] for env in finished])
            for env in finished:
                last_info = _mask_entry(info["final_info"], env)
                agent.read_mask(env, info["final_obs"][env], last_info, done=True)

    def render(self) -> Any:
        frames = self.simulator.render()
        return None if frames is None else frames[0]

    def render_problem(self) -> str | None:
        too_late = "in SAME_STEP mode an env resets before its last frame can be drawn."
        problem = f"{too_late} {_OTHER_MODE}" if self._resets_in_step else None
        return self._cannot_render(self.simulator) or problem

    def frames(self, envs: Sequence[int]) -> list[Any]:
        frames = self.simulator.render()
        return [frames[env] for env in envs]


def _mask_entry(batch: Mapping[str, Any], env: int) -> dict[str, Any]:
    """One env's observation or info, cut down to its mask."""
    given = "action_mask" in batch and ("_action_mask" not in batch or batch["_action_mask"][env])
    return {"action_mask": _row(batch["action_mask"], env)} if given else {}


def _row(batch: Any, index: int) -> Any:
    """One env's share of a batched value. In an info dict, "_key" only says who has "key"."""
    if isinstance(batch, Mapping):
        names = (name for name in batch if not (name.startswith("_") and name[1:] in batch))
        return {name: _row(batch[name], index) for name in names}
    if isinstance(batch, tuple):
        return tuple(_row(item, index) for item in batch)
    return batch[index]
