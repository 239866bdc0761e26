"""Envs and policies of every kind that the fast paths take."""

import gymnasium as gym
import numpy as np
import torch
import vmas
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import SerialEnv

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners, TurnRunners
from tests.masking.offers import Cells, Fixed, Offer, as_indices
from tests.toys import Bandit, Ring, ring_rule
from tests.vmas_arena import Arena, never_rests
from torchspecs.missions.renumbering import renumbered
from torchspecs.simulators.gym.adapter import GymBatch
from torchspecs.simulators.pettingzoo.adapter import PettingZooBatch

HYBRID = spaces.Dict(
    move=spaces.MultiDiscrete([3, 2]), fire=spaces.MultiBinary(2), aim=spaces.Box(-1, 1, (2,))
)
PARTS = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])
GOALS = {"a": {"start": [0, 0], "goal": [0.5, 0]}, "b": {"start": [0, 0.5], "goal": [-0.5, 0]}}


def rings(count, **options):
    """Of unequal length, so that resets are partial; every other one is truncated."""
    return GymBatch([Ring(length=2 + n, terminates=n % 2, **options) for n in range(count)])


def bandits(count, space):
    return GymBatch([Bandit(space, length=2 + n) for n in range(count)])


def by_sign(td):
    return torch.stack([td["observation"][..., 0] > 0, *[td["observation"][..., 0] <= 0] * 2], -1)


def not_twice(td):
    """A hook may read the last action, which TorchRL leaves in the tensordict."""
    return torch.arange(3) != td.get("action", torch.tensor(0)).unsqueeze(-1)


def differ(td, chosen):
    return torch.arange(3) != chosen[0].unsqueeze(-1) if chosen else by_sign(td)


def picture(count):
    space = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def draw(seen):
        return np.full(space.shape, 20 * seen[0], np.uint8)

    envs = [
        gym.wrappers.TransformObservation(Ring(length=2 + n), draw, space) for n in range(count)
    ]
    masked = ts.with_mask(GymBatch(envs))
    return ts.select_observations(masked, cnn_keys="view", frame_stack=2, screen_size=8)


def with_missions(count):
    env = ts.with_mask(bandits(count, spaces.Discrete(3)))
    env = ts.with_missions(env, {"a": 0, "b": 1, "c": 2}, apply=lambda simulator, mission: None)
    return ts.with_mask(env, lambda td: torch.arange(3) != td["mission"].unsqueeze(-1))


def navigation(count):
    return ts.make("vmas/navigation", num_envs=count, n_agents=2, max_steps=3)


def three(count, rule=None):
    return ts.with_mask(bandits(count, spaces.Discrete(3)), rule)


def pairs(count, rule):
    return ts.with_mask(bandits(count, spaces.MultiDiscrete([3, 3])), rule)


# Each builds an env from its size, and may give options for the policy.
SET_UPS = {
    "mask in info": lambda n: ts.with_mask(rings(n)),
    "mask in observation": lambda n: ts.with_mask(rings(n, source="observation")),
    "mask from a method": lambda n: ts.with_mask(rings(n, source="method")),
    "indices": lambda n: ts.with_mask(
        GymBatch([Offer("attribute", "legal_actions", as_indices, 2 + i) for i in range(n)])
    ),
    "own joint mask": lambda n: ts.with_mask(
        GymBatch(
            [
                Fixed(spaces.MultiDiscrete([3, 3]), 2 + i, action_mask=np.tri(3, k=-i % 2))
                for i in range(n)
            ]
        )
    ),
    "idle branches": lambda n: ts.with_mask(
        GymBatch([Cells(length=2 + i) for i in range(n)]), idle_branches=True
    ),
    "mask set aside": lambda n: ts.with_mask(
        ts.make("gym/Taxi-v4", num_envs=n, max_episode_steps=4).base_env, mask=False
    ),
    "no batch": lambda n: ts.with_mask(Ring(length=1 + n)),
    "vector env": lambda n: ts.with_mask(
        gym.wrappers.vector.ClipReward(
            gym.vector.SyncVectorEnv([lambda i=i: Ring(length=2 + i) for i in range(n)]), 0, 9
        )
    ),
    "categories": lambda n: ts.make("gym/Taxi-v4", num_envs=n, max_episode_steps=4),
    "no mask": three,
    "rule": lambda n: ts.with_mask(rings(n, source=None), ring_rule),
    "hook": lambda n: (three(n, by_sign), {"mask_hook": lambda td: [True, False, True]}),
    "hook on the last action": lambda n: (three(n), {"mask_hook": not_twice}),
    "several parts": lambda n: ts.with_mask(bandits(n, PARTS)),
    "joint": lambda n: pairs(n, ts.Joint(lambda td: ~torch.eye(3, dtype=torch.bool))),
    "dependent": lambda n: pairs(n, ts.Dependent(differ)),
    "bounds": lambda n: (
        ts.with_mask(bandits(n, HYBRID), ts.Bounds(lambda td: (td["observation"], 1))),
        {"mask_hook": ts.Bounds(lambda td: (-1, td["observation"].clamp(min=0.5)))},
    ),
    "hybrid": lambda n: ts.with_mask(bandits(n, HYBRID)),
    "own MLP": lambda n: (three(n, by_sign), {"net": nn.Sequential(nn.Linear(2, 3), nn.ReLU())}),
    "own net": lambda n: (three(n, by_sign), {"net": nn.Sequential(nn.Linear(2, 3), nn.Dropout())}),
    "tensordict net": lambda n: (
        three(n, by_sign),
        {"net": TensorDictModule(nn.Linear(2, 3), ["observation"], ["logits"])},
    ),
    "missions": with_missions,
    "renumbered missions": lambda n: renumbered(with_missions(n), {"": ["c", "d", "a", "b"]}),
    "workers with rules": lambda n: ts.with_mask(
        SerialEnv(n, [lambda i=i: ts.with_mask(Ring(length=2 + i), ring_rule) for i in range(n)])
    ),
    "missions over workers": lambda n: ts.with_missions(
        ts.with_mask(SerialEnv(n, lambda: ts.with_mask(ParallelRunners(limit=3)))),
        list("abcd"),
        apply=lambda simulator, missions: None,
    ),
    "VMAS with deaths": lambda n: ts.with_mask(
        vmas.make_env(Arena(), n, continuous_actions=False, max_steps=5), never_rests
    ),
    "images": picture,
    "dead agents": lambda n: ts.with_mask(
        PettingZooBatch([ParallelRunners(limit=2 + i) for i in range(n)])
    ),
    "two groups, in turns": lambda n: ts.with_mask(
        PettingZooBatch([TurnRunners(limit=1 + i, names=["a_0", "b_0", "a_1"]) for i in range(n)])
    ),
    "tic-tac-toe": lambda n: ts.make("pettingzoo/tictactoe", num_envs=n),
    "VMAS": navigation,
    "VMAS with missions": lambda n: ts.with_missions(navigation(n), GOALS),
}


def built(name, count, seed, noise=0.3):
    torch.manual_seed(seed)
    made = SET_UPS[name](count)
    env, options = made if isinstance(made, tuple) else (made, {})
    env.set_seed(seed)
    policy = ts.MaskedPolicy(env, **options)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.add_(noise * torch.randn_like(parameter))
    return env, policy
