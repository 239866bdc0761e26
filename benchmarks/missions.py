"""The overhead of missions in a VMAS navigation reset. A ratio of 0.8 means 25% slower."""

from collections.abc import Iterator

import torch
from torchrl.envs import VmasEnv

import torchspecs as ts
from benchmarks.harness import Result, compare

ENVS = 1024
MISSIONS = {
    f"lane {index}": {"start": [x, -0.8], "goal": [-x, 0.8]}
    for index, x in enumerate([-0.75, -0.45, -0.15, 0.15, 0.45, 0.75])
}
_BASELINE = "Same env without missions"


def _task():
    return ts.make("vmas/navigation", num_envs=ENVS, seed=0)


def _torchrl_env():
    return VmasEnv("navigation", num_envs=ENVS, continuous_actions=False, seed=0)


def _partial_reset(env):
    state, marks = env.reset(), (torch.arange(ENVS) % 32 == 0).unsqueeze(-1)
    return lambda: env.reset(state.clone().set("_reset", marks))


def run() -> Iterator[Result]:
    for name, create in {"vmas/navigation": _task, "TorchRL's VmasEnv": _torchrl_env}.items():
        env = ts.with_missions(create(), MISSIONS, seed=0)
        title = f"Reset with missions, 1,024 envs, {name}"
        yield compare(title, env.reset, {_BASELINE: create().reset}, target=0.8, least=0.2)
    ours = _partial_reset(ts.with_missions(_task(), MISSIONS))
    title = "Reset with missions, 32 of 1,024 envs, vmas/navigation"
    yield compare(title, ours, {_BASELINE: _partial_reset(_task())}, target=0.8, least=0.2)
