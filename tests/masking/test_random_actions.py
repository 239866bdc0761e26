"""Every way to draw from a masked env's action spec is legal."""

import copy
import pickle

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torchrl.data import Categorical
from torchrl.envs import (
    ExplorationType,
    GymWrapper,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import EGreedyModule, RandomPolicy

import torchspecs as ts
from tests.toys import Bandit, Ring, ring_rule

OUTER = {
    "bare": lambda env: env,
    "unwrapped": lambda env: TransformedEnv(env, StepCounter()),
    "nested": lambda env: TransformedEnv(env, StepCounter(), auto_unwrap=False),
}
COPIES = {
    "original": lambda env: env,
    "deepcopy": copy.deepcopy,
    "pickle": lambda env: pickle.loads(pickle.dumps(env)),
}


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("outer", OUTER)
def test_the_specs_of_a_used_env_and_of_its_copy_draw_legal_actions(outer, duplicate):
    original = OUTER[outer](ts.with_mask(Ring(length=50)))
    td = original.step_mdp(original.rollout(2)[-1])
    original.action_spec.rand()
    env = COPIES[duplicate](original)
    for _ in range(5):
        allowed = set(ring_rule(td).nonzero().flatten().tolist())
        assert set(env.full_action_spec.rand((50,))["action"].tolist()) == allowed
        assert {int(env.action_spec.rand()) for _ in range(25)} == allowed
        td = env.step_mdp(env.rand_step(td))
    if env is not original:
        assert set(original.action_spec.rand((50,)).tolist()) == {2, 3}


def test_the_tutorials_call_is_legal_on_taxi():
    env = ts.with_mask(gym.make("Taxi-v4"))
    assert type(env.action_spec) is Categorical
    td = env.reset()
    for _ in range(200):
        step, td = env.step_and_maybe_reset(td.set("action", env.action_spec.rand()))
        assert step["next", "reward"] != -10
    assert td["action_mask"][env.action_spec.sample()]


@pytest.mark.parametrize(
    "build",
    [
        lambda: ts.with_mask(Ring()),
        lambda: ts.with_mask(GymWrapper(Ring())),
        lambda: ts.with_mask(SyncVectorEnv([Ring, lambda: Ring(length=2)])),
        lambda: SerialEnv(2, lambda: ts.with_mask(Ring())),
    ],
)
def test_a_random_policy_on_the_action_spec_is_legal(build):
    env = build()
    batch = env.rollout(30, RandomPolicy(env.action_spec), break_when_any_done=False)
    assert torch.equal(batch["action_mask"], ring_rule(batch))


def test_the_specs_inside_a_group_or_a_dict_obey_dependent_rules_and_bounds():
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3), x=spaces.Box(-1, 1, (1,)))
    rules = [ts.Joint(lambda td: torch.eye(3)), ts.Bounds(lambda td: (0.5, 0.6))]
    env = ts.with_mask(Bandit(space), rules)
    env.reset()
    drawn = env.full_action_spec["action"].rand((40,))
    assert torch.equal(drawn["a"], drawn["b"])
    assert ((env.full_action_spec["action", "x"].rand((40,)) - 0.55).abs() < 0.0501).all()
    env = ts.make("vmas/navigation", num_envs=2, task_rule=False, rule=lambda td: [0] * 8 + [1])
    env.reset()
    assert env.full_action_spec["agents", "action"].rand().tolist() == [[8] * 4] * 2


def test_an_exploration_module_draws_under_the_mask_that_it_is_given():
    env = ts.with_mask(Ring())
    explore = EGreedyModule(env.action_spec.clone(), 1.0, 1.0, action_mask_key="action_mask")
    td = ts.MaskedQPolicy(env, mask_hook=lambda td: [0, 1, 1, 1])(env.reset())
    with set_exploration_type(ExplorationType.RANDOM):
        assert {int(explore(td.clone())["action"]) for _ in range(20)} == {1}


def test_a_spec_that_is_pickled_alone_forgets_the_state_that_it_cannot_follow():
    env = ts.with_mask(Ring())
    env.reset()
    for spec in (env.action_spec, env.full_action_spec):
        drawn = pickle.loads(pickle.dumps(spec)).rand((99,))
        assert len((drawn if torch.is_tensor(drawn) else drawn["action"]).unique()) == 4


def test_a_mask_that_an_exploration_module_leaves_on_the_spec_holds_for_one_state():
    env = ts.with_mask(Ring(None), ring_rule)
    td = env.reset()
    env.action_spec.update_mask(torch.tensor([True, False, False, False]))
    assert {int(env.action_spec.rand()) for _ in range(20)} == {0}
    env.rand_step(td)
    assert {int(env.action_spec.rand()) for _ in range(30)} == {1, 2}
