"""A user's own PPO loop in TorchRL, with our env, policy and loss against TorchRL's own.

Both sides run the one loop below, on 64 x 64 tanh networks. The peer is timed in each of its ways
to get the mask and to batch envs in one process, and the fastest counts. A `ParallelEnv` would use
more cores, and its round trip costs far more than this env's step.
"""

from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, SerialEnv
from torchrl.modules import MLP
from torchrl.objectives import ClipPPOLoss

import torchspecs as ts
from benchmarks.cheap_envs import Flat
from benchmarks.collector_step import MaskInInfo, masked_actor, reading_info
from benchmarks.harness import Result, compare

FRAMES, MINIBATCH, EPOCHS = 2048, 256, 4
DISCOUNTS = {"gamma": 0.99, "lmbda": 0.95}
OPTIONS = {"clip_epsilon": 0.2, "entropy_coeff": 0.01, "normalize_advantage": True}


class MaskInObservation(Flat):
    """The peer then needs no reader of the info."""

    observation_space = spaces.Dict(
        observation=Flat.observation_space, action_mask=spaces.Box(0, 1, (32,), np.bool_)
    )

    def observe(self):
        return {"observation": super().observe(), "action_mask": self.action_masks()}


def training(env, policy, loss):
    """A function that collects one batch and learns from it."""
    collector = Collector(
        env, policy, frames_per_batch=FRAMES, auto_register_policy_transforms=False
    )
    batches = iter(collector)
    optimiser = torch.optim.Adam(loss.parameters(), lr=3e-4)

    def iteration():
        batch = next(batches)
        with torch.no_grad():
            loss.value_estimator(batch)
        frames = batch.reshape(-1)
        for _ in range(EPOCHS):
            for minibatch in frames[torch.randperm(FRAMES)].split(MINIBATCH):
                out = loss(minibatch)
                optimiser.zero_grad()
                (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
                optimiser.step()

    return iteration


def our_training(count):
    ts.register("benchmark/env", Flat)
    env = ts.make("benchmark/env", num_envs=count) if count > 1 else ts.with_mask(Flat())
    policy = ts.MaskedPolicy(env)
    return training(env, policy, ts.make_loss("ppo", policy, **DISCOUNTS, **OPTIONS))


def torchrl_training(env):
    actor = masked_actor()
    critic = TensorDictModule(MLP(64, 1, num_cells=[64, 64]), ["observation"], ["state_value"])
    # Without the swap of weights at each call, as in ours.
    loss = ClipPPOLoss(actor, critic, functional=False, **OPTIONS)
    loss.make_value_estimator(**DISCOUNTS)
    return training(env, actor, loss)


def wrapped(simulator):
    return GymWrapper(simulator, categorical_action_encoding=True)


def torchrl_envs(count):
    if count == 1:
        return {
            "mask in the observation": wrapped(MaskInObservation()),
            "mask in the info": reading_info(wrapped(MaskInInfo())),
        }
    # Its fastest mode: in "same step", the wrapper also reads the last observations at every step.
    mode = gym.vector.AutoresetMode.DISABLED
    vector = gym.vector.SyncVectorEnv([MaskInObservation] * count, autoreset_mode=mode)
    return {
        "SyncVectorEnv": wrapped(vector),
        "SerialEnv": SerialEnv(count, lambda: wrapped(MaskInObservation())),
    }


def run() -> Iterator[Result]:
    for name, count in (("1 env", 1), ("16 envs", 16)):
        envs = torchrl_envs(count).items()
        peers = {f"TorchRL's own parts, {way}": torchrl_training(env) for way, env in envs}
        yield compare(f"own PPO loop, {name}", our_training(count), peers, target=2, least=1)
