from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from benchmarks.cheap_envs import Structured
from tests.envs.smac_toys import Original
from tests.envs.zoo_toys import ParallelRunners
from tests.losses.games import Market, play
from tests.toys import Bandit
from torchspecs.algorithms.dqn_gradient import FusedDQN
from torchspecs.algorithms.replay.buffer import Replay, stored_sizes
from torchspecs.algorithms.replay.n_step import is_greedy, spans
from torchspecs.policy.base import actor_of


class DeadEnd(gym.Env):
    """Is cut off after two steps, in a state that allows nothing."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def action_masks(self):
        return [self.time < 2, False, self.time < 2]

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, float(action), False, self.time == 2, {}


ENVS = {
    "one agent": partial(Market, envs=3),
    "a group, truncated": partial(Market, 3, envs=2, truncates=True),
    "dead agents": lambda: ts.with_mask(ParallelRunners()),
    "the dead are paid": lambda: ts.with_mask(Original()),
    "branches": lambda: ts.with_mask(Structured()),
    "categories, and an empty last mask": lambda: ts.with_mask(DeadEnd()),
}


def set_up(env, **options):
    policy = ts.MaskedQPolicy(env, epsilon=0.3, **options)
    actor, batch = actor_of(policy), play(env, policy, 12).reshape(-1, 12)
    actor.net.normalize(True)
    if actor.net.normalizer:
        actor.net.normalizer.update(batch)
    replay = Replay(stored_sizes([actor]), len(batch), 12)
    replay.add(batch, spans([actor], batch))
    loss = ts.make_loss("dqn", policy, gamma=0.9, double_dqn=True)
    return actor, loss, replay, FusedDQN.of(actor, loss, replay.columns)


@pytest.mark.parametrize("name", ENVS)
def test_the_gradient_equals_autograds_in_float64(name):
    actor, loss, replay, fused = set_up(ENVS[name]())
    for key, weight in actor.net.named_parameters():
        weight.data.normal_(std=0.3)
        loss.target_value_network_params[tuple(key.split("."))].data.normal_(std=0.3)
    rows = replay.draw(200)
    assert (fused.is_greedy(rows) == is_greedy([actor], replay.tensordict(rows))).all()
    paths = replay.paths(rows[:40], 0.9, lambda later: later % 3 > 0)
    assert paths.lengths.max() > 1
    value = fused.backward(paths, divisor=4)
    found = [weight.grad.double() for weight in fused.parameters]

    sample = replay.transitions(paths, [("next", *actor.group.prefix, "reward")])
    sample["next"][actor.group.key("reward")] /= 4
    actor.net.double(), loss.double()
    expected = loss(sample.apply(lambda v: v.double() if v.is_floating_point() else v))["loss"]
    np.testing.assert_allclose(value, expected.item(), rtol=1e-4)
    gradients = torch.autograd.grad(expected, list(actor.net.parameters()))
    torch.testing.assert_close(found, list(gradients), rtol=1e-3, atol=1e-4)


def test_it_leaves_hooks_and_other_nets_to_the_plain_loss():
    assert set_up(Market(), mask_hook=lambda td: td["action_mask"])[-1] is None
    assert set_up(Market(one_hot=True))[-1] is None
    assert set_up(Market(), recurrent="gru")[-1] is None


def test_a_target_sums_up_to_three_steps_of_greedy_play():
    env = ts.make("gym/CartPole-v1", num_envs=3, seed=0)
    policy = ts.MaskedQPolicy(env, epsilon=0.5)
    actor, batch = actor_of(policy), play(env, policy, 30)
    batch["next", "reward"].normal_()
    replay = Replay(stored_sizes([actor]), 3, 40)
    for _ in range(2):  # The second wraps around.
        replay.add(batch, spans([actor], batch))
    for weight in policy.parameters():  # What counts is what is greedy by now.
        weight.data.normal_(std=0.3)
    follows = lambda rows: is_greedy([actor], replay.tensordict(rows))  # noqa: E731
    paths = replay.paths(replay.newest(30).ravel(), 0.9, follows)
    assert set(paths.lengths) == {1, 2, 3}
    found = replay.transitions(paths, [("next", "reward")]).reshape(3, 30)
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
    replay.add(batch)
    expected = [action == [1, 0] for action in batch["action"][0].tolist()]
    assert any(expected)
    assert is_greedy([actor], replay.tensordict(np.arange(60))).tolist() == expected
