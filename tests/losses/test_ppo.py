import copy
import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import torchspecs as ts
from tests.toys import Ring
from torchspecs.algorithms import ppo
from torchspecs.algorithms.returns.advantage import AdvantageEstimator
from torchspecs.spec.groups import Group
from torchspecs.torchrl.losses.ppo import DecisionGAE
from torchspecs.torchrl.policies.base import actor_of


def advantages_by_hand(value, next_value, reward, done, terminated, acts, acts_next, gamma, lmbda):
    """One agent's GAE, forwards from each move; None where the batch ends before its outcome."""

    def advantage(move):
        paid = 0.0
        for t in range(move, len(value)):
            paid += reward[t]
            if done[t] or (t == len(value) - 1 and acts_next):
                return paid + gamma * next_value[t] * (not terminated[t]) - value[move]
            if t + 1 < len(value) and acts[t + 1]:
                later = advantage(t + 1) or 0.0
                return paid + gamma * next_value[t] - value[move] + gamma * lmbda * later
        return None

    return [advantage(t) if acts[t] else None for t in range(len(value))]


@given(st.integers(0, 2**31), st.integers(1, 9))
def test_advantages_follow_each_agents_own_moves(seed, length):
    random = np.random.default_rng(seed)
    value, next_value, reward = torch.tensor(random.normal(size=(3, length, 3, 1)))
    done = torch.tensor(random.random((length, 1)) < 0.25)
    terminated = done & torch.tensor(random.random((length, 1)) < 0.5)
    acts = torch.tensor(random.random((length + 1, 3)) < 0.6)
    following = {"v": next_value, "reward": reward, "active": acts[1:]}
    batch = TensorDict(
        {
            "g": {"v": value, "active": acts[:-1]},
            "next": {"g": following, "done": done, "terminated": terminated},
        },
        batch_size=[length],
    )
    group = Group(("g",), (3,), ts.ActionSpec(0, (2,)), [("g", "action")])
    critic = TensorDictModule(lambda v: v, [("g", "v")], [("g", "state_value")])
    DecisionGAE(AdvantageEstimator(group, 0.9, 0.8), critic)(batch)
    for agent in range(3):
        columns = (x[:, agent, 0].tolist() for x in (value, next_value, reward))
        flags = (done[:, 0].tolist(), terminated[:, 0].tolist(), acts[:-1, agent].tolist())
        expected = advantages_by_hand(*columns, *flags, bool(acts[-1, agent]), 0.9, 0.8)
        assert batch["g", "credited"][:, agent].tolist() == [x is not None for x in expected]
        found = batch["g", "advantage"][:, agent, 0].tolist()
        assert found == pytest.approx([x or 0.0 for x in expected], abs=1e-12)


def test_advantages_match_torchrl_where_everyone_acts():
    env = ts.make("gym/Taxi-v4", num_envs=3, seed=0, max_episode_steps=7)
    policy = ts.MaskedPolicy(env)
    batch, loss = env.rollout(20, policy, break_when_any_done=False), ts.make_loss("ppo", policy)
    with torch.no_grad():
        stock = GAE(gamma=0.99, lmbda=0.95, value_network=loss.critic_network, deactivate_vmap=True)
        expected = stock(batch.clone())["advantage"]
    torch.testing.assert_close(
        loss.value_estimator(batch)["advantage"], expected, atol=1e-4, rtol=0
    )


@pytest.fixture
def game():
    env = ts.make("pettingzoo/tictactoe", num_envs=4, seed=0)
    policy = ts.MaskedPolicy(env)
    loss = ts.make_loss("ppo", policy, entropy_coeff=0.1, critic_coeff=1.0, loss_critic_type="l2")
    batch = loss.value_estimator(env.rollout(20, policy, break_when_any_done=False))
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return policy, loss, batch


def test_the_loss_equals_a_float64_computation_over_those_who_moved(game):
    policy, loss, batch = game
    own = batch["player"][batch["player", "credited"]]
    logits, _ = actor_of(policy, "player").net(batch, None)
    logits = logits.detach().double()[batch["player", "credited"]].numpy()
    weights = np.exp(logits) * own["action_mask"].numpy()
    probs = weights / weights.sum(-1, keepdims=True)
    ratio = probs[range(len(own)), own["action"]] / own["action_log_prob"].double().exp().numpy()
    advantage = own["advantage"].double().numpy()[:, 0]
    gain = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    entropy = -(probs * np.log(np.where(probs > 0, probs, 1))).sum(-1)
    found = loss(batch).detach()
    assert found["loss_objective"].item() == pytest.approx(-gain.mean(), abs=1e-5)
    assert found["loss_entropy"].item() == pytest.approx(-0.1 * entropy.mean(), abs=1e-5)
    assert found["loss_critic"].item() == pytest.approx((advantage**2).mean(), abs=1e-5)


def test_waiting_agents_add_nothing(game):
    policy, loss, batch = game
    before, waiting = loss(batch), ~batch["player", "active"]
    batch["player", "action_mask"][waiting] = torch.arange(9) == 0
    batch["player", "action"][waiting] = 5
    after = loss(batch)
    assert all(before[key] == after[key] for key in before.keys() if key.startswith("loss_"))
    after["loss_objective"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in policy.parameters())


def test_a_stored_action_that_its_mask_forbids_is_named(game):
    _, loss, batch = game
    batch["player", "action_mask"][0, 0, 0, batch["player", "action"][0, 0, 0]] = False
    with pytest.raises(ts.IllegalActionError, match="forbidden by its stored mask"):
        loss(batch)


@pytest.mark.parametrize("central", [False, True])
def test_only_a_central_critic_sees_the_other_agents(central):
    env = ts.make("vmas/navigation", num_envs=2)
    critic = ts.make_loss("ppo", ts.MaskedPolicy(env), central_critic=central).critic_network
    td = env.reset()
    before = critic(td.clone())["agents", "state_value"]
    td["agents", "observation"][:, 3] += 1
    assert before.shape == (2, 4, 1)
    assert torch.equal(critic(td)["agents", "state_value"][:, 0], before[:, 0]) != central


def test_a_flattened_batch_never_bootstraps_from_another_env():
    env = ts.make("gym/CartPole-v1", num_envs=4, seed=0)
    policy = ts.MaskedPolicy(env)
    estimate = ts.make_loss("ppo", policy).value_estimator
    batch = next(iter(Collector(env, policy, frames_per_batch=24)))
    flat = estimate(batch.reshape(-1).clone())["advantage"]
    torch.testing.assert_close(flat, estimate(batch)["advantage"].reshape(-1, 1))


def test_a_batch_of_random_steps_is_named():
    env = ts.make("gym/CartPole-v1")
    with pytest.raises(ts.SetupError, match="steps that its policy took"):
        ts.make_loss("ppo", ts.MaskedPolicy(env))(env.rollout(3))


@given(st.integers(0, 2**31), st.integers(1, 12))
def test_each_term_and_its_gradient_follow_the_formula(seed, rows):
    random = np.random.default_rng(seed)
    log_prob, old, advantage, value = random.normal(size=(4, rows)) * [[0.3], [0.3], [5], [1]]
    counted = random.random(rows) < 0.7
    count = max(counted.sum(), 1)
    scaled = advantage
    if count > 1:
        scaled = (advantage - advantage[counted].mean()) / advantage[counted].std(ddof=1)
    ratio = np.exp(log_prob - old)
    is_flat = np.where(scaled > 0, ratio > 1.3, ratio < 0.9)
    objective = -scaled * np.where(is_flat, ratio.clip(0.9, 1.3), ratio)

    def given_as(values, otherwise):
        return torch.tensor(np.where(counted, values, otherwise), dtype=torch.float32)

    new = given_as(log_prob, -math.inf).requires_grad_()
    flags = torch.tensor(counted)
    weight = ppo.mean_weights(flags, torch.float32)
    seen = ppo.standardised(given_as(advantage, math.nan), flags)
    loss = ppo.ppo_loss(new, given_as(old, -math.inf), seen, weight, clip=(0.1, 0.3))
    loss.sum().backward()
    for found, expected in [
        (loss, objective),
        (new.grad, np.where(is_flat, 0, objective)),
        (ppo.approximate_kl(new, given_as(old, 0), weight), ratio - 1 - np.log(ratio)),
        (ppo.value_loss(given_as(value, 9), given_as(old, 0), weight), (value - old) ** 2),
        (ppo.entropy_loss(given_as(value, 9), weight), -value),
    ]:
        np.testing.assert_allclose(found.detach(), counted * expected / count, 1e-3, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip_epsilon": 0.05, "normalize_advantage": True, "entropy_coeff": 0.3},
        {"reduction": "sum", "loss_critic_type": "l1", "critic_coeff": 2.0, "clip_value": 0.01},
        {"reduction": "none", "entropy_bonus": False},
        {"critic_coeff": 0.0},
        {"max_importance_ratio": 1.1, "clip_epsilon": (0.1, 0.3)},
    ],
    ids=str,
)
def test_where_everyone_acts_the_loss_is_torchrls_with_the_same_options(options):
    if not set(options) <= set(inspect.signature(ClipPPOLoss).parameters):
        pytest.skip("this TorchRL lacks an option")
    env = ts.make("gym/Taxi-v4", num_envs=3, seed=0)
    policy = ts.MaskedPolicy(env)
    critic = ts.make_loss("ppo", policy).critic_network
    stock = ClipPPOLoss(copy.deepcopy(policy), copy.deepcopy(critic), **options)
    loss = ts.make_loss("ppo", policy, critic=critic, **options)
    batch = loss.value_estimator(env.rollout(9, policy, break_when_any_done=False).detach())
    batch["state_value"] = torch.randn(3, 9, 1)
    batch["action_log_prob"] += 0.3 * torch.randn(3, 9)
    found, expected = (each(batch.reshape(-1)) for each in (loss, stock))
    for key, value in expected.items():
        torch.testing.assert_close(found[key], value, atol=1e-5, rtol=1e-4)
    assert {key for key in found.keys() if key.startswith("loss")} <= set(expected.keys())


def test_the_value_is_clipped_around_the_one_that_the_estimator_saw():
    env = ts.with_mask(Ring())
    policy = ts.MaskedPolicy(env)
    critic = torch.nn.Linear(1, 1)
    loss = ts.make_loss("ppo", policy, critic=critic, clip_value=0.1)
    with torch.no_grad():
        batch = loss.value_estimator(env.rollout(5, policy))
        before = loss(batch)["value_clip_fraction"]
        critic.bias += 1
    assert (before, loss(batch)["value_clip_fraction"]) == (0, 1)
