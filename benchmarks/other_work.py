"""Work outside the plain training run: a batched `EnvBase`, workers on a slow env, `evaluate`."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import torchspecs as ts
from benchmarks.cheap_envs import EPISODE, STATES, Flat, Slow
from benchmarks.equal_settings import BATCHES, CASES, EPOCHS, our_speed, peer_speed
from benchmarks.harness import Result, compare, compare_speeds

WORKERS, SLOW_STEPS = 2, 64


class FlatTensors(EnvBase):
    """`Flat`, written as one batch of tensors."""

    def __init__(self, num_envs):
        super().__init__(batch_size=[num_envs])
        one = Flat()
        self.readings, self.masks, self.best = map(
            torch.tensor, (one.readings, one.masks, one.best)
        )
        self.state = self.time = torch.zeros(num_envs, dtype=torch.int64)
        self.observation_spec = Composite(
            observation=Unbounded((num_envs, 64)),
            action_mask=Binary(shape=(num_envs, 32), dtype=torch.bool),
            shape=[num_envs],
        )
        self.action_spec = Categorical(32, shape=[num_envs])
        self.reward_spec = Unbounded((num_envs, 1))

    def _shown(self, **more):
        entries = {"observation": self.readings[self.state], "action_mask": self.masks[self.state]}
        return TensorDict({**entries, **more}, self.batch_size)

    def _reset(self, td):
        which = torch.tensor(True) if td is None else td.get("_reset", torch.tensor(True))
        self.state = torch.where(
            which.flatten(), torch.randint_like(self.state, STATES), self.state
        )
        self.time = torch.where(which.flatten(), 0, self.time)
        return self._shown()

    def _step(self, td):
        action = td["action"]
        reward = (action == self.best[self.state]).float()
        self.state, self.time = (5 * self.state + action + 1) % STATES, self.time + 1
        return self._shown(reward=reward[:, None], done=(self.time == EPISODE)[:, None])

    def _set_seed(self, seed):
        pass


def batched_envs() -> Iterator[Result]:
    for name, _, *sizes, _ in CASES[1:3]:
        ours, peer = partial(our_speed, FlatTensors, *sizes), partial(peer_speed, Flat, *sizes)
        yield compare_speeds(f"train, a batched EnvBase, {name}", ours, "MaskablePPO", peer)


def peer_with_workers():
    """One process per env, which is the only split that it has."""
    envs = SubprocVecEnv([Slow] * WORKERS)
    model = MaskablePPO("MlpPolicy", envs, n_steps=8 * SLOW_STEPS, batch_size=256, n_epochs=EPOCHS)
    start = time.perf_counter()
    model.learn(BATCHES * 8 * WORKERS * SLOW_STEPS)
    seconds = time.perf_counter() - start
    envs.close()
    return model.num_timesteps / seconds


def workers() -> Iterator[Result]:
    ours = partial(our_speed, Slow, WORKERS, 8 * SLOW_STEPS, 256, workers=WORKERS)
    name = f"train, a 1 ms step, {WORKERS} envs in {WORKERS} processes"
    yield compare_speeds(name, ours, "MaskablePPO", peer_with_workers, rounds=3)
    alone = partial(our_speed, Slow, 8 * WORKERS, SLOW_STEPS, 256)
    name = f"train, a 1 ms step, {8 * WORKERS} envs in {WORKERS} workers"
    yield compare_speeds(name, partial(alone, workers=WORKERS), "No workers", alone, rounds=3)


def evaluation(num_envs, episodes) -> Result:
    ts.register("benchmark/evaluated", Flat)
    with tempfile.TemporaryDirectory() as out:
        ts.train("benchmark/evaluated", frames=256, num_envs=1, steps=256, eval_episodes=1, out=out)
        policy = ts.load(out)
    env = ts.make("benchmark/evaluated", num_envs=num_envs, seed=0)
    envs = DummyVecEnv([Flat] * num_envs)
    peer = partial(evaluate_policy, MaskablePPO("MlpPolicy", envs), envs, episodes, warn=False)
    ours = partial(ts.evaluate, policy, env, episodes=episodes)
    name = f"evaluate, {episodes} episodes on {num_envs} env{'s' * (num_envs > 1)}"
    return compare(name, ours, {"sb3-contrib's evaluate_policy": peer}, rounds=5)


def run() -> Iterator[Result]:
    yield from batched_envs()
    yield evaluation(1, 10)
    yield evaluation(64, 256)
    yield from workers()
