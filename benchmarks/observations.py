"""Image preprocessing against Gymnasium's wrappers, and embedding lookup against a dense layer."""

from collections.abc import Callable, Iterator
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

import torchspecs as ts
from benchmarks.harness import Result, compare
from torchspecs.networks.mlp import DEFAULT_HIDDEN, DefaultNetwork, default_encoder, mlp
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.spec import spec_of

ENVS = 16


class Screen(gym.Env[Any, Any]):
    """An image env that does almost no work, so that only the wrappers are timed."""

    def __init__(self, shape: tuple[int, ...], length: int) -> None:
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(4)
        self._frames = np.random.default_rng(length).integers(0, 256, (4, *shape), np.uint8)
        self._length, self._steps = length, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._steps = 0
        return self._frames[0], {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        return self._frames[self._steps % 4], 0.0, self._steps >= self._length, False, {}


def _stepper(env: EnvBase) -> Callable[[], None]:
    state, action = env.reset(), env.full_action_spec.zero()

    def steps() -> None:
        nonlocal state
        for _ in range(10):
            _, state = env.step_and_maybe_reset(state.update(action))

    return steps


def _images(shape: tuple[int, ...]) -> Result:
    def prepared(index: int) -> gym.Env[Any, Any]:
        small = wrappers.ResizeObservation(Screen(shape, 100 + index), (64, 64))
        return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(small), 4)

    def wrapped(env: Any) -> EnvBase:
        return GymWrapper(env, categorical_action_encoding=True)

    raw = SyncVectorEnv([lambda i=i: Screen(shape, 100 + i) for i in range(ENVS)])
    ours = ts.select_observations(raw, cnn_keys="rgb", grayscale=True, frame_stack=4)
    vector = SyncVectorEnv(
        [lambda i=i: prepared(i) for i in range(ENVS)], autoreset_mode=AutoresetMode.SAME_STEP
    )
    serial = SerialEnv(ENVS, [lambda i=i: wrapped(prepared(i)) for i in range(ENVS)])
    baselines = {
        "Gymnasium wrappers, vector env in GymWrapper": _stepper(wrapped(vector)),
        "Gymnasium wrappers, SerialEnv of GymWrappers": _stepper(serial),
    }
    name = f"Resize {shape[0]}x{shape[1]} to 64, grayscale, 4-frame stack, {ENVS} envs, 10 steps"
    return compare(name, _stepper(ours), baselines, target=1.0, least=0.15)


def _taxi_network() -> Result:
    env = ts.make("gym/Taxi-v4")
    group, states = groups_of(env)[""], torch.randint(500, (256,))
    _, one_hot, size = default_encoder(spec_of(env), group)
    dense = torch.nn.Sequential(one_hot, mlp(size, DEFAULT_HIDDEN, 6, 0.01))

    def trained(net: torch.nn.Module) -> Callable[[], object]:
        return lambda: torch.autograd.grad(net(states).sum(), list(net.parameters()))

    ours = trained(DefaultNetwork(spec_of(env), group, 6))
    name = "Taxi's default network, forward and backward, 256 states"
    return compare(name, ours, {"The same layers on one-hot vectors": trained(dense)})


def run() -> Iterator[Result]:
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield _images((210, 160, 3))
        yield _images((96, 96, 3))
    finally:
        cv2.setNumThreads(threads)
    yield _taxi_network()
