"""A batch of three envs for each adapter, for each layer, and for the layers together.

Every episode lasts at least two steps, and every case forbids some action in its first state.
"""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
import vmas
from gymnasium import spaces
from torchrl.envs import (
    GymWrapper,
    PettingZooWrapper,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VmasWrapper,
)

import torchspecs as ts
from tests.envs.smac_toys import Lite, Original
from tests.envs.toy_simulator import Corridor, CorridorAdapter
from tests.envs.zoo_toys import ParallelRunners, TurnRunners
from tests.toys import Bandit, Ring
from torchspecs.missions.renumbering import renumbered
from torchspecs.simulators.gym.adapter import GymBatch
from torchspecs.simulators.pettingzoo.adapter import PettingZooBatch
from torchspecs.simulators.smac.adapter import SmacBatch

ENVS = 3
LENGTHS = (2, 3, 4)
GOALS = {"a": {"start": [0, 0], "goal": [0.5, 0]}, "b": {"start": [0, 0.5], "goal": [-0.5, 0]}}


class RandomRing(Ring):
    """A ring that shows noise beside its position, so that a seed matters."""

    def _report(self, stepped):
        observation, info = super()._report(stepped)
        return observation + self.np_random.random(dtype=np.float32), info


class Camera(Bandit):
    """Shows its last random numbers in its rendering."""

    render_mode = "rgb_array"

    def __init__(self, length):
        super().__init__(spaces.Discrete(3), length=length)

    def _observe(self):
        self.seen = super()._observe()
        return self.seen

    def render(self):
        return np.full((8, 8, 3), 100 * abs(self.seen[0]), np.uint8)


class ShortCorridor(Corridor):
    def begin(self, seed):
        super().begin(seed)
        self.cell = 2 + self.cell % 3


def rings():
    return [partial(RandomRing, length=length, terminates=length % 2) for length in LENGTHS]


def cameras():
    return GymBatch([Camera(length) for length in LENGTHS])


def runners():
    return PettingZooBatch([ParallelRunners(lives=(2, 3, 9), limit=n) for n in LENGTHS])


def navigation():
    return vmas.make_env("navigation", ENVS, continuous_actions=False, max_steps=3, n_agents=2)


def by_sign(td):
    return torch.arange(3) != (td["observation"][..., :1] > 0)


def not_the_mission(td):
    return torch.arange(3) != td["mission"].unsqueeze(-1)


def differ(td, chosen):
    return torch.arange(3) != chosen[0].unsqueeze(-1) if chosen else by_sign(td)


def never_rests(td):
    return torch.arange(9) > 0


def always_bets(td):
    return [False, True]


def ignore(simulator, assignment):
    pass


def missions(env):
    return ts.with_missions(env, {"a": 0, "b": 1, "c": 2}, apply=ignore)


def every_layer():
    env = renumbered(ts.with_mask(missions(cameras()), not_the_mission), {"": list("cdab")})
    sizes = {"screen_size": 8, "frame_stack": 2, "vector_stack": 2, "frame_dilation": 2}
    return ts.select_observations(env, mlp_keys="state", cnn_keys="view", **sizes)


def dependent_under_a_stack():
    pairs = GymBatch([Bandit(spaces.MultiDiscrete([3, 3]), length=length) for length in LENGTHS])
    env = ts.with_mask(pairs, ts.Dependent(differ))
    env = ts.with_mask(env, lambda td: torch.arange(6) != 2)
    return ts.select_observations(env, mlp_keys="state", vector_stack=2)


def torchrl_workers():
    def worker(ring):
        return GymWrapper(ring(source="observation"), categorical_action_encoding=True)

    plain = [partial(Ring, length=length) for length in LENGTHS]
    return ts.with_mask(SerialEnv(ENVS, [partial(worker, ring) for ring in plain]))


def torchrl_zoo_workers():
    def worker(limit):
        return PettingZooWrapper(ParallelRunners(lives=(2, 3, 9), limit=limit), use_mask=True)

    return ts.with_mask(SerialEnv(ENVS, [partial(worker, limit) for limit in LENGTHS]))


def own_workers():
    def worker(ring):
        return ts.with_mask(ring())

    return ts.with_mask(SerialEnv(ENVS, [partial(worker, ring) for ring in rings()]))


ADAPTERS = {
    "Gymnasium": lambda: ts.with_mask(GymBatch([ring() for ring in rings()])),
    "Gymnasium vector": lambda: ts.with_mask(gym.vector.SyncVectorEnv(rings())),
    "PettingZoo in parallel": lambda: ts.with_mask(runners()),
    "PettingZoo in turns": lambda: ts.with_mask(
        PettingZooBatch([TurnRunners(limit=n, names=["a_0", "b_0", "a_1"]) for n in (1, 2, 3)])
    ),
    "OpenSpiel": lambda: ts.make("openspiel/kuhn_poker", num_envs=ENVS, rule=always_bets),
    "SMAC": lambda: ts.with_mask(SmacBatch([Original() for _ in range(ENVS)])),
    "SMAClite": lambda: ts.with_mask(SmacBatch([Lite() for _ in range(ENVS)])),
    "VMAS": lambda: ts.with_mask(navigation(), never_rests),
    "a user's adapter": lambda: ts.with_mask(
        CorridorAdapter([ShortCorridor() for _ in range(ENVS)]), lambda td: [True, False]
    ),
    "TorchRL's VMAS": lambda: ts.with_mask(VmasWrapper(navigation()), never_rests),
    "TorchRL's Gym in workers": torchrl_workers,
    "TorchRL's PettingZoo in workers": torchrl_zoo_workers,
    "our envs in workers": own_workers,
}
LAYERS = {
    "rule": lambda: ts.with_mask(cameras(), by_sign),
    "missions": lambda: ts.with_mask(missions(cameras()), not_the_mission),
    "missions in VMAS": lambda: ts.with_missions(ts.with_mask(navigation(), never_rests), GOALS),
    "missions over workers": lambda: missions(own_workers()),
    "stacks of agents": lambda: ts.select_observations(ts.with_mask(runners()), vector_stack=3),
    "dependent under a stack": dependent_under_a_stack,
    "every layer": every_layer,
    "every layer under TorchRL's": lambda: TransformedEnv(every_layer(), StepCounter()),
}
CASES = ADAPTERS | LAYERS
# All of TorchRL's VMAS envs draw from one random stream.
COPIES_NEED_A_SEED = {"TorchRL's VMAS"}
