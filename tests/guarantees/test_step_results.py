"""What a simulator's step returns is read rightly, or refused with its cause."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import PassiveEnvChecker, TimeLimit, TransformReward

import torchspecs as ts
from tests.guarantees.doors import Doors, ManyDoors, TwoAtDoors


def edited(env, edit):
    """`env`, whose step gives what `edit` makes of its five values."""
    step = env.step
    env.step = lambda action: edit(*step(action))
    return env


def paying(reward):
    return edited(Doors(), lambda observation, _, *rest: (observation, reward, *rest))


def rewards_of(env, *group):
    return ts.with_mask(env).rollout(2)["next", *group, "reward"].flatten().tolist()


@pytest.mark.parametrize("reward", [np.array([2.0]), [2], torch.tensor([2.0]), np.float16(2)])
def test_one_number_is_a_reward_in_any_holder(reward):
    assert rewards_of(paying(reward)) == [2, 2]


def in_a_wrapped_batch(env):
    return gym.vector.VectorWrapper(SyncVectorEnv([lambda: env]))


@pytest.mark.parametrize("reward", [[1.0, 2.0], (1, 2), np.array([1.0, 2.0])], ids=repr)
@pytest.mark.parametrize("wrap", [gym.Wrapper, in_a_wrapped_batch])
def test_a_reward_for_each_agent_is_refused_with_the_line_that_adds_them_up(reward, wrap):
    with pytest.raises(ts.SetupError, match=r"reward.*TransformReward\(env, sum\)"):
        rewards_of(wrap(paying(reward)))
    assert rewards_of(wrap(TransformReward(paying(reward), sum))) == [3, 3]


@pytest.mark.parametrize("reward", [None, {"points": 1}, "much", []], ids=repr)
def test_any_other_reward_is_named(reward):
    with pytest.raises(ts.SetupError, match=r"the reward of the env is .*expected one number"):
        rewards_of(paying(reward))


def test_a_vector_env_must_pay_one_number_for_each_env():
    vector = edited(ManyDoors(), lambda seen, _, *rest: (seen, np.ones((6, 2)), *rest))
    with pytest.raises(ts.SetupError, match=r"rewards have shape \[6, 2\]"):
        rewards_of(vector)


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (Doors, lambda env: env),
        (Doors, lambda env: TimeLimit(env, 5)),
        (Doors, PassiveEnvChecker),
        (Doors, in_a_wrapped_batch),
        (ManyDoors, lambda env: env),
        (TwoAtDoors, lambda env: env),
    ],
)
def test_a_step_that_returns_nothing_is_named(make, wrap):
    env = ts.with_mask(wrap(edited(make(), lambda *result: None)))
    with pytest.raises(ts.SetupError, match=r"step\(\) of .*None"):
        env.rollout(2)


def test_an_error_of_the_simulators_own_is_passed_on():
    def fail(*result):
        raise TypeError("the simulator's own")

    with pytest.raises(TypeError, match="the simulator's own"):
        rewards_of(TimeLimit(edited(Doors(), fail), 5))


def test_a_live_agent_without_an_observation_is_named():
    env = edited(TwoAtDoors(), lambda seen, *rest: ({"left": seen["left"]}, *rest))
    with pytest.raises(ts.SetupError, match=r"'right'.*no observation"):
        rewards_of(env, "agents")


def test_an_agents_reward_must_be_one_number():
    def paying_both(reward):
        return edited(
            TwoAtDoors(), lambda seen, _, *rest: (seen, dict.fromkeys(seen, reward), *rest)
        )

    assert rewards_of(paying_both(np.array([2.0])), "agents") == [2] * 4
    with pytest.raises(ts.SetupError, match="the reward of the agent 'left'"):
        rewards_of(paying_both([1.0, 2.0]), "agents")


def test_an_observation_cannot_pass_for_the_flag_that_turns_the_checks_off():
    env = Doors()
    env.observation_space = gym.spaces.Dict(active=gym.spaces.Discrete(2))
    with pytest.raises(ts.SpecError, match=r"named 'active'.*Rename it"):
        ts.with_mask(env)
