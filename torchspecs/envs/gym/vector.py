"""Gymnasium's vector envs, in any autoreset mode."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from torchspecs._arguments import short_seed
from torchspecs._compat.gymnasium import plain_copies
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.codecs import Arrays
from torchspecs.envs.gym.adapter import GymBatch, observation_spaces
from torchspecs.envs.gym.conversions import first_reset
from torchspecs.envs.masks.names import may_name_a_mask
from torchspecs.envs.masks.places import renumbering_wrapper
from torchspecs.envs.masks.request import SILENCE, Doubt, Found, MaskRequest, Suspect
from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import SetupError

_OTHER_MODE = "Create the vector env with autoreset_mode NEXT_STEP or DISABLED."


class GymVector(Adapter):
    """Drives a vector env that can reset some of its envs, through `options["reset_mask"]`."""

    takes_copies = False
    no_partial_step = "a Gymnasium vector env steps all of them. Use ts.make(task, num_envs=n)."

    def __init__(self, env: Any) -> None:
        # Not from `metadata`, which vector envs of one class share up to Gymnasium 1.3.
        mode = AutoresetMode(env.unwrapped.autoreset_mode)
        self._resets_in_step = mode == AutoresetMode.SAME_STEP
        if mode == AutoresetMode.NEXT_STEP and not getattr(env.unwrapped, "shared_memory", True):
            raise SetupError(
                "without shared memory, an AsyncVectorEnv in NEXT_STEP mode resets an env again"
                " after it has been reset, which gives a false step. Create it with"
                " autoreset_mode=gymnasium.vector.AutoresetMode.DISABLED."
            )
        spaces = env.single_observation_space, env.single_action_space
        self._agent = AgentGroup((env.num_envs,), *spaces, mask=None)
        super().__init__([env], {"": self._agent}, started=True)
        self._after_restart: Arrays = {}
        self._first_state: tuple[Any, Any] | None = env.reset()
        self._observe(self.root.rows, self._first_state[0])

    @classmethod
    def adapt(cls, env: Any) -> Adapter:
        """The quickest route that keeps terminal observations and masks."""
        if type(env) is SyncVectorEnv:
            return GymBatch(env.envs)
        if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return cls(env)
        # A natively vectorised env, such as CartPole's, cannot reset only some of its envs.
        return GymBatch(plain_copies(env))

    def _probe(self) -> None:
        vector, native = self.simulator.unwrapped, self.native_masks[""]
        observations, info = self._first_state or self.simulator.reset()
        self._first_state, outer = None, [self.simulator.single_observation_space]
        state = _row(observations, 0), info if isinstance(info, list) else _row(info, 0)
        find = partial(native.find, 0, *state, renumbered_by=renumbering_wrapper(self.simulator))
        if isinstance(vector, SyncVectorEnv):
            find(vector.envs[0])
            native.note_hidden(outer + observation_spaces(vector.envs[0]))
        elif callable(native.request.mask):
            raise SetupError(
                "a mask function cannot reach the envs of an AsyncVectorEnv, which are in other"
                " processes. Wrap each in a gymnasium.Wrapper with an action_masks() method."
            )
        elif "action_mask" in {*_names(state[0]), *_names(state[1])} and not native.request.mask:
            find(None)
        else:  # The workers' envs are out of reach, so one like them shows what they have.
            with closing(vector.env_fns[0]()) as sample:
                first_reset(sample)
                find(sample)
                native.note_hidden(outer + observation_spaces(sample))
        self._refuse_late_reading()

    def _refuse_late_reading(self) -> None:
        native = self.native_masks[""]
        source = native.source_of(0)
        if source and not source.place.is_entry and self._resets_in_step:
            problem = (
                f"in SAME_STEP mode an env resets before {source.place} can give its last mask."
            )
            sure = native.found.as_asked or str(source.place) == "action_masks()"
            native.ask(MaskRequest(mask=False))
            suspect = Suspect(
                Doubt.HIDDEN if sure else Doubt.LOST, problem, f"{_OTHER_MODE} {SILENCE}"
            )
            native.found = Found(suspects=(suspect,))

    def _observe(self, envs: list[int], observations: Any) -> None:
        rows = self._agent.observations.read_batch(observations, self.num_envs)
        self._agent.write(envs, {key: array[envs] for key, array in rows.items()})

    def _read(self, envs: list[int], observations: Any, info: Any, done: Any = None) -> None:
        self._observe(envs, observations)
        if self._agent.native:
            simulators = self._simulators_of_masks()
            for env in envs:
                state = self._mask_entries(observations, env), self._mask_entries(info, env)
                ended = done is not None and done[env]
                self._agent.read_mask(env, *state, simulators[env], done=ended)

    def _simulators_of_masks(self) -> Sequence[Any]:
        """For each env, what has the attribute or method that the mask is read from."""
        vector, source = self.simulator.unwrapped, self.native_masks[""].source_of(0)
        if source is None or source.place.is_entry:
            return [None] * self.num_envs
        if isinstance(vector, SyncVectorEnv):
            return vector.envs
        values = vector.call(name := source.place.name)
        is_method = source.place.kind == "method"
        return [SimpleNamespace(**{name: partial(_same, v) if is_method else v}) for v in values]

    def _mask_entries(self, batch: Any, env: int) -> dict[str, Any]:
        """One env's observation or info, cut down to what may be its mask."""
        source = self.native_masks[""].source_of(0)
        names = _names(batch)
        wanted = (
            filter(may_name_a_mask, names) if source is None else {source.place.path[0]} & names
        )
        return {name: _row(batch[name], env) for name in wanted if _is_given(batch, name, env)}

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
        if self.infos and done.any():
            # In SAME_STEP mode, the info of an env that is done is already its next episode's.
            last = info["final_info"] if self._resets_in_step else info
            self.infos.ended_in_batch(envs, done, last)
        finished = np.flatnonzero(done).tolist() if self._resets_in_step else []
        self.restarted, self._after_restart = set(finished), {}
        if finished:  # Show their last state now, and keep their new one for the reset.
            self._after_restart = agent.read(reward=False)
            del self._after_restart["done"]
            agent.observe(finished, [info["final_obs"][env] for env in finished])
            for env in finished:
                last_info = self._mask_entries(info["final_info"], env)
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


def _same(value: Any) -> Any:
    return value


def _names(batch: Any) -> Any:
    return batch.keys() if isinstance(batch, Mapping) else set()


def _is_given(batch: Mapping[Any, Any], name: Any, env: int) -> bool:
    """In an info dict, "_key" says which envs have "key"."""
    return f"_{name}" not in batch or bool(batch[f"_{name}"][env])


def _row(batch: Any, index: int) -> Any:
    """One env's share of a batched value."""
    if isinstance(batch, Mapping):
        flags = {f"_{name}" for name in batch}
        names = (name for name in batch if name not in flags and _is_given(batch, name, index))
        return {name: _row(batch[name], index) for name in names}
    if isinstance(batch, tuple):
        return tuple(_row(item, index) for item in batch)
    return batch[index] if np.ndim(batch) else batch
