import pytest
import torch
from gymnasium import spaces
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type

import torchspecs as ts
from benchmarks.cheap_envs import Structured
from tests.envs.zoo_toys import ParallelRunners, TurnRunners
from tests.training.set_ups import bandits
from tests.training.test_collect import started


@pytest.mark.parametrize("game", [Structured, ParallelRunners, TurnRunners])
def test_greedy_batches_equal_torchrls(game):
    envs = [ts.with_mask(game()) for _ in range(2)]
    policy = ts.MaskedQPolicy(envs[0], epsilon=1)
    for env in envs:
        env.set_seed(0)
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        found = started(envs[0]).collect(policy, 12)
        expected = envs[1].rollout(12, policy, break_when_any_done=False).reshape(-1, 12)
    torch.testing.assert_close(found.to_dict(), expected.to_dict())


@pytest.mark.parametrize("actions", [5, 3000], ids=["few values", "many values"])
def test_it_explores_the_allowed_actions_and_follows_new_weights(actions):
    env = ts.with_mask(bandits(8, spaces.Discrete(actions)), lambda td: torch.arange(actions) < 4)
    net, rollouts = nn.Linear(2, actions), started(env)
    policy = ts.MaskedQPolicy(env, net, epsilon=0.4)
    net.weight.data.zero_()
    for sign, expected in ((1, [0.1, 0.1, 0.1, 0.7]), (-1, [0.7, 0.1, 0.1, 0.1])):
        net.bias.data = sign * torch.arange(float(actions))
        drawn = rollouts.collect(policy, 250)["action"]
        assert (drawn.flatten().bincount() / 2000).tolist() == pytest.approx(expected, abs=0.03)
