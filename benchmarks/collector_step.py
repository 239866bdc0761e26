"""One env under TorchRL's `Collector`: our env and policy against TorchRL's own."""

from collections.abc import Iterator

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Binary, Composite
from torchrl.envs import GymWrapper, default_info_dict_reader
from torchrl.modules import MLP, MaskedCategorical, ProbabilisticActor

import torchspecs as ts
from benchmarks.cheap_envs import Flat
from benchmarks.harness import Result, compare

STEPS = 500


class MaskInInfo(Flat):
    """Offers its mask where both sides read it."""

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"action_mask": self.action_masks()}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.action_masks()}


def collecting(env, policy):
    collector = Collector(
        env, policy, frames_per_batch=STEPS, auto_register_policy_transforms=False
    )
    return iter(collector).__next__


def reading_info(env):
    spec = Composite(action_mask=Binary(32, dtype=torch.bool))
    return env.set_info_dict_reader(default_info_dict_reader(["action_mask"], spec))


def masked_actor():
    return ProbabilisticActor(
        TensorDictModule(MLP(64, 32, num_cells=[64, 64]), ["observation"], ["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )


def torchrl_collecting():
    env = GymWrapper(MaskInInfo(), categorical_action_encoding=True)
    return collecting(reading_info(env), masked_actor())


def run() -> Iterator[Result]:
    env = ts.with_mask(MaskInInfo())
    peers = {"GymWrapper with TorchRL's masked actor": torchrl_collecting()}
    ours = collecting(env, ts.MaskedPolicy(env))
    # Long rounds, so that both sides pay their share of Python's garbage collections.
    yield compare(f"{STEPS} steps of 1 env under Collector", ours, peers, target=1.3, least=2)
