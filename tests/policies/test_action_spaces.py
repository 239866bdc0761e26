import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, check_env_specs

import torchspecs as ts
from tests.toys import Bandit

SPACES = {
    "start": spaces.Discrete(3, start=-1),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 2]]),
    "binary": spaces.MultiBinary(3),
    "box": spaces.Box(-2, 3, (2, 2)),
    "open box": spaces.Box(0, np.inf, (2,), np.float64),
    "hybrid": spaces.Dict(move=spaces.Discrete(10), aim=spaces.Box(-1, 1, (1,))),
    "nested": spaces.Tuple((spaces.Discrete(2), spaces.Dict(a=spaces.MultiDiscrete([3, 2])))),
}
NOT_BOTH_ONE = torch.ones(3, 3, dtype=torch.bool).index_put(
    (torch.tensor(1),) * 2, torch.tensor(False)
)


def not_both_one(td, chosen):
    return NOT_BOTH_ONE[chosen[0]] if chosen else [True] * 3


def bandits(space, count=4):
    return SyncVectorEnv([lambda: Bandit(space, length=3)] * count)


def assert_replays(policy, batch):
    key = policy.dist_sample_keys[0]
    action = batch.select(*key) if isinstance(key, list) else batch[key]
    dist = policy.get_dist(batch)
    torch.testing.assert_close(dist.log_prob(action), batch["action_log_prob"])
    assert dist.log_prob(dist.sample()).isfinite().all()
    assert dist.entropy().shape == batch.batch_size


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("batched", [False, True])
def test_every_space_reaches_the_simulator_in_its_own_form(name, batched):
    env = ts.with_mask(bandits(SPACES[name]) if batched else Bandit(SPACES[name]))
    check_env_specs(env)
    assert ("action_mask" in env.observation_spec) == ("box" not in name)
    policy = ts.MaskedPolicy(env)
    assert_replays(policy, env.rollout(6, policy, break_when_any_done=False))


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([3, 2]), SPACES["hybrid"]])
@pytest.mark.parametrize("integer", [False, True])
def test_a_torchrl_env_keeps_its_own_keys_and_encoding(space, integer):
    inner = GymWrapper(Bandit(space), categorical_action_encoding=integer)
    env = ts.with_mask(inner)
    assert env.action_keys == inner.action_keys
    policy = ts.MaskedPolicy(env)
    for td in (env.rand_action(env.reset()), policy(env.reset())):
        assert inner.full_action_spec.is_in(td.select(*env.action_keys))
    assert_replays(policy, td)


@pytest.mark.parametrize("rule", [ts.Joint(lambda td: NOT_BOTH_ONE), ts.Dependent(not_both_one)])
@pytest.mark.parametrize("side", ["env", "model"])
def test_dependent_actions_are_legal_and_exact(rule, side):
    env = ts.with_mask(bandits(spaces.MultiDiscrete([3, 3])), rule if side == "env" else None)
    check_env_specs(env)
    policy = ts.MaskedPolicy(env, mask_hook=rule if side == "model" else None)
    batch = next(iter(Collector(env, policy, frames_per_batch=200)))
    first, second = batch["action"].unbind(-1)
    assert NOT_BOTH_ONE[first, second].all()
    assert torch.equal(batch["action_mask"][..., 3:], NOT_BOTH_ONE[first])
    assert_replays(policy, batch)
    dist = policy.get_dist(batch)
    pairs = itertools.product(range(3), repeat=2)
    probabilities = torch.stack([dist.log_prob(torch.tensor(pair)).exp() for pair in pairs])
    torch.testing.assert_close(probabilities.sum(0), torch.ones(4, 50))
    assert not probabilities[4].any()


@pytest.mark.parametrize("rule", [ts.Joint(lambda td: NOT_BOTH_ONE), ts.Dependent(not_both_one)])
def test_the_env_holds_dependent_actions_to_its_rule(rule):
    env = ts.with_mask(bandits(spaces.MultiDiscrete([3, 3])), rule)
    pairs = env.rollout(50, break_when_any_done=False)["action"].reshape(-1, 2).unique(dim=0)
    assert pairs.tolist() == NOT_BOTH_ONE.nonzero().tolist()
    with pytest.raises(ts.IllegalActionError, match=r"action 1 in branch 1; allowed: 0, 2\."):
        env.step(env.reset().set("action", torch.ones(4, 2, dtype=torch.int64)))


def test_a_dead_end_is_never_offered_by_a_joint_mask_and_is_named_for_a_function():
    table = torch.tensor([[0, 0], [1, 0], [0, 1]])
    space = spaces.MultiDiscrete([3, 2])
    env = ts.with_mask(bandits(space), ts.Joint(lambda td: table))
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: [[1, 1, 1], [0, 1]])
    assert (env.rollout(3, policy)["action"] == torch.tensor([2, 1])).all()
    dead_end = ts.Dependent(lambda td, chosen: table[chosen[0]] if chosen else [1, 0, 0])
    env = ts.with_mask(bandits(space), dead_end)
    with pytest.raises(ts.NoLegalActionError, match=r"branch 1 after choosing \[0\]"):
        env.rollout(1, ts.MaskedPolicy(env))


def test_a_huge_joint_mask_is_refused_at_once():
    with pytest.raises(ts.SetupError, match=r"1,000,000.*ts\.Dependent"):
        ts.with_mask(Bandit(spaces.MultiDiscrete([50] * 400)), ts.Joint(lambda td: 1 / 0))


@pytest.mark.parametrize("side", ["env", "model"])
def test_continuous_actions_stay_in_their_bounds(side):
    rule = ts.Bounds(lambda td: (td["observation"] - 0.1, td["observation"] + 0.1))
    env = ts.with_mask(bandits(spaces.Box(-1, 1, (2,))), rule if side == "env" else None)
    check_env_specs(env)
    policy = ts.MaskedPolicy(env, mask_hook=rule if side == "model" else None)
    batch = env.rollout(30, policy, break_when_any_done=False)
    assert batch["action_bounds"].shape == (4, 30, 2, 2)
    assert (batch["action"] - batch["observation"]).abs().max() <= 0.1 + 1e-6
    assert_replays(policy, batch)
    if side == "env":
        with pytest.raises(ts.IllegalActionError, match="continuous dimension 0; allowed"):
            env.step((td := env.reset()).set("action", td["observation"] + 0.2))


@pytest.mark.parametrize(
    ("bounds", "error", "message"),
    [
        ((0.5, 0.2), ts.NoLegalActionError, "low 0.5 is above high 0.2"),
        ((2, 3), ts.NoLegalActionError, "must overlap"),
        ((float("nan"), 1), ts.MaskValueError, "NaN"),
        (None, ts.MaskValueError, "pair"),
        (([0, 0, 0], 1), ts.MaskShapeError, "one entry per continuous dimension"),
    ],
)
def test_bad_bounds_are_named(bounds, error, message):
    with pytest.raises(error, match=message):
        ts.with_mask(Bandit(spaces.Box(-1, 1, (2,))), ts.Bounds(lambda td: bounds)).reset()


@pytest.mark.parametrize("mode", [{"multidiscrete_actions": True}, {"continuous_actions": True}])
def test_vmas_runs_in_its_other_action_modes(mode):
    env = ts.make("vmas/navigation", num_envs=3, **mode)
    check_env_specs(env)
    policy = ts.MaskedPolicy(env)
    batch = env.rollout(5, policy)
    replayed = policy.get_dist(batch).log_prob(batch["agents", "action"])
    torch.testing.assert_close(replayed, batch["agents", "action_log_prob"])


@pytest.mark.parametrize("rule", [ts.Joint(lambda td: NOT_BOTH_ONE), ts.Dependent(not_both_one)])
def test_acting_again_on_one_tensordict_is_not_held_to_the_first_choice(rule):
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3])), rule)
    policy, td = ts.MaskedPolicy(env), env.reset()
    assert len({tuple(policy(td)["action"].tolist()) for _ in range(80)}) == 8
    td["action_mask"][:3] = torch.tensor([False, False, True])
    assert all(policy(td)["action"][0] == 2 for _ in range(10))
