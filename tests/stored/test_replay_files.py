"""A buffer that a release stored without the mask's history is still learned from."""

from functools import partial

import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn

import torchspecs as ts
from tests.stored.samples import TINY, unequal_pairs
from tests.toys import Bandit
from torchspecs.storage.folder import RunFolder


class ReadsTheMask(nn.Linear):
    def forward(self, observation, mask):
        return super().forward(torch.cat([observation, mask.float()], -1))


def train(run, **options):
    net = TensorDictModule(ReadsTheMask(8, 6), ["observation", "action_mask"], ["action_value"])
    env = partial(Bandit, spaces.MultiDiscrete([3, 3]), length=5)
    ts.train(env, algorithm="dqn", net=net, rule=ts.Dependent(unequal_pairs), out=run, **options)
    return RunFolder(run).history()[-1]


def test_a_resume_keeps_a_buffer_that_has_no_history(tmp_path):
    train(tmp_path, num_envs=2, **TINY)
    content = torch.load(tmp_path / "replay.pt", weights_only=True)
    del content["experience"]["replay"]["columns"]["action_mask_history",]
    torch.save(content, tmp_path / "replay.pt")
    assert train(tmp_path, resume=True, frames=40)["replay_frames"] == 40
