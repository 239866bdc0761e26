"""Trains our policy or MaskablePPO's within a budget. Both give `act(observation, mask)`."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium

import torchspecs as ts

Act = Callable[[Any, Any], Any]
PEER_ENVS = 16


class Outcome(NamedTuple):
    score: float
    frames: int
    seconds: float


@dataclass(frozen=True)
class Contest:
    """`ours(seed)` and `peer(seed, seconds)` each train once, and score the greedy policy."""

    title: str
    goal: str
    ours: Callable[[int], Outcome]
    peer: Callable[[int, float], Outcome] | None = None
    seconds: float | None = None
    references: Callable[[], dict[str, float]] = field(default=dict)


def train_ours(task: Any, seed: int, seconds: float, watch: Any = None, **options: Any) -> Any:
    """The result of `ts.train`, and the time of the whole call, which ends at `seconds`."""
    start = time.perf_counter()

    def callback(now: Any) -> None:
        if watch:
            watch(now)
        if time.perf_counter() - start > seconds:
            now.stop()

    with tempfile.TemporaryDirectory() as out:
        result = ts.train(task, seed=seed, out=out, callback=callback, **options)
    assert result.illegal_actions == 0
    return result, time.perf_counter() - start


def train_peer(
    factory: Callable[[], gymnasium.Env], seed: int, seconds: float, gamma: float = 0.99
) -> tuple[Act, int]:
    """MaskablePPO's policy and frames, at our MLP's settings: its own defaults are much slower.

    Its clock is the process's CPU time, so that a busy machine takes nothing from it.
    """
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = DummyVecEnv([factory] * PEER_ENVS)
    space = envs.observation_space
    is_one_hot = isinstance(space, gymnasium.spaces.Box) and space.dtype.kind != "f"
    envs = VecNormalize(envs, norm_obs=not is_one_hot, gamma=gamma)
    start = time.process_time()

    def time_left() -> float:
        return max(1 - (time.process_time() - start) / seconds, 0)

    model = MaskablePPO(
        "MultiInputPolicy" if isinstance(space, gymnasium.spaces.Dict) else "MlpPolicy",
        envs,
        learning_rate=lambda _: 1e-3 * time_left(),
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        gamma=gamma,
        ent_coef=0.01,
        seed=seed,
    )
    model.learn(10**9, callback=lambda *_: time_left() > 0)

    def act(observation: Any, mask: Any) -> Any:
        seen = envs.normalize_obs(observation)
        return model.predict(seen, action_masks=mask, deterministic=True)[0]

    return act, model.num_timesteps


def play(env: Any, act: Act, seed: int | None = None) -> float:
    """The return of one episode of an env with `action_masks()`."""
    (observation, _), total, over = env.reset(seed=seed), 0.0, False
    while not over:
        observation, reward, *ends, _ = env.step(act(observation, env.action_masks()))
        total, over = total + reward, any(ends)
    return total
