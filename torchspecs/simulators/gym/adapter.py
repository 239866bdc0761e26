"""Plain Gymnasium envs, one or many."""

from collections.abc import Mapping, Sequence

import gymnasium
import numpy as np

from torchspecs._arguments import short_seed
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.step_results import blame_result, one_number, wrong_result
from torchspecs.envs.tables import AgentGroup
from torchspecs.envs.wrapper_guard import GuardSettings, Members, WrapperGuard
from torchspecs.masks.discovery.places import wrappers_of
from torchspecs.simulators.gym.action_wrappers import follow_action_wrappers
from torchspecs.simulators.gym.conversions import first_reset
from torchspecs.spec.read_spaces import refuse_old_gym

_PLAIN_NUMBERS = {float, int, np.float64, np.float32}


def observation_spaces(env: object) -> list[object]:
    """The observation space of each wrapper and of the env inside, outermost first."""
    return [getattr(layer, "observation_space", None) for layer in wrappers_of(env)]


class GymBatch(Adapter):
    """Steps plain envs in a loop."""

    def __init__(self, envs: Sequence[gymnasium.Env]) -> None:
        self.gym_env = first = envs[0]
        refuse_old_gym(first.observation_space, "the observation space")
        agent = AgentGroup((len(envs),), first.observation_space, first.action_space, mask=None)
        super().__init__(envs, {"": agent}, started=len(envs) == 1)
        self._first_state: tuple[object, object] | None = first_reset(first)
        self._stepped = self.simulators

    def observation_names(self, group: str) -> set[str]:
        names = super().observation_names(group)
        # As in EnvPool's ports, thousands of categories would dwarf the other inputs.
        is_jumanji = type(self.gym_env.unwrapped).__module__.startswith("jumanji.")
        return names - {"step_count"} if is_jumanji else names

    def _guard_with(self, members: Members, settings: GuardSettings) -> None:
        # Around the calls alone, since a mask's own code may step the env to look ahead.
        self._stepped = WrapperGuard(self.simulators, members, settings).guarded(self.simulators)

    def _probe(self) -> None:
        observation, info = self._first_state or first_reset(self.gym_env)
        self._first_state = None
        native = self.native_masks[""]
        native.find(0, observation, info, self.gym_env)
        native.note_hidden(observation_spaces(self.gym_env))
        follow_action_wrappers(native, self.gym_env)

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        agent = self.groups[""]
        observations = []
        for env, seed in zip(envs, seeds, strict=True):
            reset = self._stepped[env].reset
            observation, info = reset(
                seed=None if seed is None else short_seed(seed), options=options
            )
            agent.read_mask(env, observation, info, self.simulators[env])
            observations.append(observation)
        agent.observe(envs, observations)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        agent = self.groups[""]
        native = agent.native
        simulators = self.simulators
        stepped = self._stepped
        infos = self.infos
        chosen = agent.actions.each(actions[""])
        observations = []
        rewards = []
        endings = {}
        for env in envs:
            simulator = simulators[env]
            try:
                result = stepped[env].step(chosen[env])
            except (AssertionError, TypeError, ValueError) as error:
                blame_result(simulator, error)
                raise
            try:
                observation, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise wrong_result(simulator, result) from None
            done = terminated or truncated
            if native is not None:
                native.offer(env, 0, observation, info, simulator, done)
            if done:
                endings[env] = bool(terminated), bool(truncated)
                if infos is not None:
                    infos.ended(env, info)
            elif infos is not None:
                infos.latest[env] = info
            observations.append(observation)
            rewards.append(reward if type(reward) in _PLAIN_NUMBERS else one_number(reward))
        entries = agent.observations.stack(observations)
        entries["reward"] = np.array(rewards, np.float32).reshape(-1, 1)
        entries["terminated"], entries["truncated"] = _flags(agent, envs, endings)
        agent.write(envs, entries)


def _flags(
    agent: AgentGroup, envs: list[int], endings: Mapping[int, tuple[bool, bool]]
) -> tuple[np.ndarray, np.ndarray]:
    """The "terminated" and "truncated" of these envs, from the pairs of those that have one."""
    if not endings and len(envs) == len(agent.rows):
        return agent.no_flags, agent.no_flags
    flags = np.zeros((2, len(envs), 1), bool)
    for env, pair in endings.items():
        flags[:, envs.index(env), 0] = pair
    return flags[0], flags[1]
