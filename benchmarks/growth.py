"""How time and memory scale with 10x the envs, agents or actions, and over a long run."""

import gc
import os
from collections.abc import Iterator
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import torchspecs as ts
from benchmarks.harness import Result, compare

# The profiler does not see NumPy's bytes. At this size, torch runs all but the net's first layer.
BASE = {"envs": 64, "agents": 4, "actions": 20}


class NoOpEnv(EnvBase):
    """A simulator that does no work, so that only torchspecs is measured."""

    def __init__(self, envs, agents, actions):
        super().__init__(batch_size=[envs])
        shape = (envs, agents)

        def by_agent(**leaves):
            return Composite(agents=Composite(leaves, shape=shape), shape=[envs])

        self.observation_spec = by_agent(observation=Unbounded((*shape, 8)))
        self.full_action_spec = by_agent(action=Categorical(actions, shape))
        self.full_reward_spec = by_agent(reward=Unbounded((*shape, 1)))

    def _reset(self, tensordict=None):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        return self._reset().update(self.full_reward_spec.zero())

    def _set_seed(self, seed):
        pass


def rollout(**sizes):
    env = ts.with_mask(NoOpEnv(**sizes), lambda td: torch.arange(sizes["actions"]) % 2 == 0)
    return torch.no_grad()(partial(env.rollout, 10, ts.MaskedPolicy(env)))


def allocated(fn):
    """The bytes that torch allocates during a call."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        fn()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiled.events())


def resident():
    gc.collect()
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run() -> Iterator[Result]:
    small = rollout(**BASE)
    for axis, size in BASE.items():
        large, baseline = rollout(**{**BASE, axis: 10 * size}), "10 rollouts at the base size"
        ten = {baseline: lambda: [small() for _ in range(10)]}
        yield compare(f"10x the {axis}, time", large, ten, target=1, rounds=3)
        ratio = 10 * allocated(small) / allocated(large)
        yield Result(f"10x the {axis}, bytes allocated", baseline, [ratio], 1)

    env = ts.make("gym/Taxi-v4", num_envs=100, seed=0)
    policy, td, sizes = ts.MaskedPolicy(env), env.reset(), []
    with torch.no_grad():
        for step in range(1, 11_001):
            _, td = env.step_and_maybe_reset(policy(td))
            if step in (1_000, 11_000):
                sizes.append(resident())
    note = f"{(sizes[1] - sizes[0]) / 1e6:+.1f} MB"
    name = "Resident memory after a million Taxi frames"
    yield Result(name, "Memory after warm-up", [sizes[0] / sizes[1]], 0.99, note)
