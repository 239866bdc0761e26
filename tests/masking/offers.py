"""Envs that offer their mask in any place and form, and that judge the actions themselves."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tests.envs.zoo_toys import ParallelRunners, TurnRunners
from tests.toys import ring_mask

BOX = spaces.Box(-100, 100, (1,), np.float32)


def as_indices(mask):
    return np.flatnonzero(mask).tolist()


def as_int8(mask):
    return mask.astype(np.int8)


class Offer(gym.Env):
    """A ring of four actions. `encode(mask)` is at `place`, under `name`. Illegal moves count."""

    def __init__(self, place="info", name="action_mask", encode=as_int8, length=5):
        self.place, self.name, self.encode, self.length = place, name, encode, length
        self.action_space, self.observation_space = spaces.Discrete(4), BOX
        self.position = self.illegal = self.calls = 0
        if place == "obs":
            self.observation_space = spaces.Dict({"seen": BOX, name: spaces.MultiBinary(4)})
        if place == "method":
            setattr(self, name, self._offered)

    def _offered(self):
        self.calls += 1
        return self.encode(ring_mask(self.position))

    def _report(self):
        seen = np.array([self.position], np.float32)
        if self.place == "attribute":
            setattr(self, self.name, self._offered())
        if self.place == "obs":
            return {"seen": seen, self.name: self._offered()}, {}
        if self.place == "nested info":
            return seen, {"extras": {self.name: self._offered()}}
        return seen, {self.name: self._offered()} if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self._report()

    def step(self, action):
        legal = bool(ring_mask(self.position)[action])
        self.illegal += not legal
        self.position += 1
        observation, info = self._report()
        return observation, float(legal), self.position >= self.length, False, info


class Fixed(gym.Env):
    """Any action space, with the same `info` in every state. It keeps the actions that it gets."""

    def __init__(self, action_space, length=50, **info):
        self.action_space, self.observation_space = action_space, BOX
        self.length, self.info, self.received = length, info, []

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), dict(self.info)

    def step(self, action):
        assert self.action_space.contains(action)
        self.received.append(action)
        self.steps += 1
        return np.zeros(1, np.float32), 0.0, self.steps >= self.length, False, dict(self.info)


class Cells(gym.Env):
    """Each cell picks one of 3 orders. One cell has a unit; the others' branches are all False."""

    def __init__(self, cells=3, length=4):
        self.action_space, self.length = spaces.MultiDiscrete([3] * cells), length
        self.observation_space = spaces.Box(0, 1, (cells,), np.float32)
        self.cells = cells

    def _report(self):
        self.unit = int(self.np_random.integers(self.cells))
        mask = np.zeros((self.cells, 3), bool)
        mask[self.unit, 1:] = True
        return mask[:, 1].astype(np.float32), {"action_mask": mask.ravel()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._report()

    def step(self, action):
        assert np.flatnonzero(action).tolist() == [self.unit]
        reward, self.steps = float(action[self.unit] == 1 + self.unit % 2), self.steps + 1
        observation, info = self._report()
        return observation, reward, self.steps >= self.length, False, info


class _Offering:
    """Runners whose mask is in `info[name]`, or comes from the method `name(agent)`."""

    def __init__(self, place, name, encode=as_int8):
        super().__init__(source=None)
        self.place, self.name, self.encode = place, name, encode
        if place == "method":
            setattr(self, name, self._offered)

    def _offered(self, agent):
        return self.encode(ring_mask(self.moves[agent]))

    def _info(self, agent):
        return {self.name: self._offered(agent)} if self.place == "info" else {}

    def _move(self, agent, action):
        assert ring_mask(self.moves[agent])[action], "an illegal action reached the simulator"
        return super()._move(agent, action)


class ParallelOffer(_Offering, ParallelRunners):
    pass


class TurnOffer(_Offering, TurnRunners):
    pass


class TorchOffer(EnvBase):
    """A TorchRL ring. Its mask is a tensordict entry, a method, or on its action spec."""

    def __init__(self, place, name="action_mask", encode=lambda mask: mask):
        super().__init__()
        self.place, self.name, self.encode, self.position = place, name, encode, 0
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec, self.reward_spec = Categorical(4), Unbounded((1,))
        if place == "td":
            sample = self._offered()
            self.observation_spec[name] = Unbounded(sample.shape, dtype=sample.dtype)
        if place == "method":
            setattr(self, name, self._offered)

    def _offered(self):
        return torch.as_tensor(self.encode(ring_mask(self.position)))

    def _state(self):
        td = TensorDict(observation=[float(self.position)], done=[self.position >= 5])
        if self.place == "spec":
            self.action_spec.update_mask(self._offered())
        return td.set(self.name, self._offered()) if self.place == "td" else td

    def _reset(self, tensordict=None, **kwargs):
        self.position = 0
        return self._state()

    def _step(self, tensordict):
        assert ring_mask(self.position)[tensordict["action"]], "an illegal action was taken"
        self.position += 1
        return self._state().set("reward", torch.ones(1))

    def _set_seed(self, seed):
        pass
