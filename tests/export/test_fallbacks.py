import itertools

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import GymWrapper

import torchspecs as ts
from tests.export.models import Model, masked_bandit, opinionated
from tests.toys import Bandit

T, F = True, False
PAIRS = spaces.MultiDiscrete([3, 2])
FIRST = [[T, F, F], [T, T]]
HOOKS = {
    "plain": lambda td: FIRST,
    "joint": ts.Joint(lambda td: [[T, T], [F, F], [F, F]]),
    "dependent": ts.Dependent(lambda td, chosen: FIRST[len(chosen)]),
}


def answers(policy, path, options=None, **row):
    """What the exported model gives for one row of limits, over many observations."""
    ts.export_onnx(policy, path / "model.onnx", **options or {})
    feed = {name: torch.tensor([value] * 64) for name, value in row.items()}
    return Model(path / "model.onnx")(observation=torch.randn(64, 2), **feed)


@pytest.mark.parametrize(
    ("hook", "kind", "greedy"),
    list(itertools.product(HOOKS, [ts.MaskedPolicy, ts.MaskedQPolicy], [T, F])),
)
def test_a_hook_that_leaves_nothing_gives_way_to_the_games_mask(hook, kind, greedy, tmp_path):
    policy = opinionated(kind(masked_bandit(PAIRS), mask_hook=HOOKS[hook]), 1.0)
    options = {"deterministic": greedy, "logits": T}
    found = answers(policy, tmp_path, options, action_mask=[F, F, T, F, T])
    assert found["discrete_actions"].unique(dim=0).tolist() == [[2, 1]]
    assert (found["logits"] > -1e38).unique(dim=0).tolist() == [[F, F, T, F, T]]


def test_a_hook_still_narrows_an_empty_mask(tmp_path):
    policy = opinionated(ts.MaskedPolicy(masked_bandit(PAIRS), mask_hook=HOOKS["plain"]), 1.0)
    found = answers(policy, tmp_path, {"logits": T}, action_mask=[F] * 5)
    assert (found["logits"] > -1e38).unique(dim=0).tolist() == [[T, F, F, T, T]]


def test_a_hook_gives_way_before_the_envs_own_rules_do(tmp_path):
    last = ts.Dependent(lambda td, chosen: [[F, F, T], [F, T]][len(chosen)])
    policy = opinionated(ts.MaskedPolicy(masked_bandit(PAIRS, last), mask_hook=HOOKS["plain"]), 1.0)
    found = answers(policy, tmp_path, action_mask=[T] * 5)
    assert found["discrete_actions"].unique(dim=0).tolist() == [[2, 1]]


def test_a_hook_outside_the_games_bounds_gives_way_to_them(tmp_path):
    env = ts.with_mask(Bandit(spaces.Box(-1, 1, (1,))), ts.Bounds(lambda td: (-1, 1)))
    policy = opinionated(ts.MaskedPolicy(env, mask_hook=ts.Bounds(lambda td: (-1, 0))), 1.0)
    values = answers(policy, tmp_path, action_bounds=[[0.5, 0.625]])["continuous_actions"]
    assert 0.5 <= values.min() <= values.max() <= 0.625


@pytest.mark.parametrize("in_net", [F, T])
def test_the_mask_counts_where_the_env_had_none_and_the_policy_narrows(in_net, tmp_path):
    env = GymWrapper(gym.make("MountainCar-v0"), categorical_action_encoding=True)
    allowed = torch.tensor([T, T, F])
    net = TensorDictSequential(
        TensorDictModule(torch.nn.Linear(2, 3), ["observation"], ["logits"]),
        TensorDictModule(lambda logits: allowed.expand_as(logits), ["logits"], ["action_mask"]),
    )
    policy = ts.MaskedPolicy(env, **{"net": net} if in_net else {"mask_hook": lambda td: allowed})
    found = answers(policy, tmp_path, {"logits": T}, action_mask=[F, T, T])
    assert (found["logits"] > -1e38).unique(dim=0).tolist() == [[F, T, F]]
    assert env.rollout(3, policy)["action_mask"].tolist() == [[T, T, F]] * 3
