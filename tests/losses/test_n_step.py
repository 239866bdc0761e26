import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.losses.games import play
from tests.toys import Bandit
from torchspecs.algorithms.replay.buffer import Replay, stored_sizes
from torchspecs.algorithms.replay.n_step import (
    greedy_transitions,
    is_greedy,
    n_step_limits,
    window_rows,
)
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.policies.base import actor_of


def test_a_target_sums_up_to_three_steps_of_greedy_play():
    env = ts.make("gym/CartPole-v1", num_envs=3, seed=0)
    policy = ts.MaskedQPolicy(env, epsilon=0.5)
    actor, batch = actor_of(policy), play(env, policy, 30)
    batch["next", "reward"].normal_()
    replay = Replay(stored_sizes([actor]), 3, 40)
    for _ in range(2):  # The second wraps around.
        replay.add(as_batch(batch), n_step_limits([actor.group], as_batch(batch), 3))
    for weight in policy.parameters():  # What counts is what is greedy by now.
        weight.data.normal_(std=0.3)
    minibatches = torch.from_numpy(window_rows(replay, replay.newest(30), 3))  # One for each env.
    windows = [replay.columns().rows(rows.flatten()).reshape(3, 30) for rows in minibatches]
    found = torch.stack([as_tensordict(greedy_transitions([actor], each, 0.9)) for each in windows])
    assert found["steps_to_next_obs"].unique().tolist() == [1, 2, 3]
    greedy, following = (
        batch["action"] == policy(batch.copy())["action_value"].argmax(-1),
        batch["next"],
    )
    assert following["done"].any()
    for row, start in np.ndindex(3, 30):
        end = start
        while end < min(start + 2, 29) and greedy[row, end + 1] and not following["done"][row, end]:
            end += 1
        rewards = following["reward"][row, start : end + 1, 0].tolist()
        step = found[row, start]
        assert step["steps_to_next_obs"] == len(rewards)
        expected = sum(0.9**k * reward for k, reward in enumerate(rewards))
        assert step["next", "reward"].item() == pytest.approx(expected, abs=1e-6)
        assert step["next", "observation"].equal(following["observation"][row, end])


def test_under_a_joint_mask_a_step_is_greedy_if_it_took_the_best_combination():
    allowed = ~torch.eye(3, dtype=torch.bool)
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3]), length=5), ts.Joint(lambda td: allowed))
    net = torch.nn.Linear(2, 6)
    # Branch by branch the best is (0, 1), which is worth 3. (1, 0) is worth 6.
    scores = torch.tensor([2.0, 1, 0, 5, 1, 0])
    net.load_state_dict({"weight": torch.zeros(6, 2), "bias": scores})
    policy = ts.MaskedQPolicy(env, net, epsilon=1.0)
    actor, batch = actor_of(policy), play(env, policy, 60).reshape(1, 60)
    replay = Replay(stored_sizes([actor]), 1, 60)
    replay.add(as_batch(batch))
    expected = [action == [1, 0] for action in batch["action"][0].tolist()]
    assert any(expected)
    assert is_greedy([actor], replay.batch(np.arange(60))).tolist() == expected
