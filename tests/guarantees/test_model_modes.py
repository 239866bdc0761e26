"""Dropout, BatchNorm and NaN in a policy's net give the right result or an error."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

import torchspecs as ts

QUICK = {"frames": 64, "steps": 32, "minibatch": 32, "epochs": 1, "eval_episodes": 2}


class Gauge(gym.Env):
    def __init__(self, broken_from=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))
        self.action_space = spaces.Discrete(3)
        self.broken_from = broken_from
        self.steps = 0
        self.blind_steps = 0

    def observe(self):
        self.is_broken = self.broken_from is not None and self.time >= self.broken_from
        reading = self.np_random.normal(size=4).astype(np.float32)
        return reading * np.float32(np.nan if self.is_broken else 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        self.blind_steps += self.is_broken
        self.time += 1
        return self.observe(), 1.0, self.time == 8, False, {}


class FunctionalDropout(nn.Module):
    def forward(self, value):
        return nn.functional.dropout(value, 0.5, self.training)


class StackedGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 16, num_layers=2, dropout=0.5)

    def forward(self, value):
        return self.gru(value.reshape(1, -1, 16))[0].reshape(value.shape)


def fitted_batch_norm():
    layer = nn.BatchNorm1d(16)
    layer(torch.randn(64, 16) + 1)
    return layer


def net_with(layer, outputs=3):
    return nn.Sequential(nn.Linear(4, 16), layer, nn.Linear(16, outputs))


def gauges():
    return ts.with_mask(gym.vector.SyncVectorEnv([Gauge] * 4))


def rollout(env, policy):
    with torch.no_grad():
        return env.rollout(6, policy).reshape(-1)


def assert_first_ratio_is_one(policy, batch):
    replayed = policy.get_dist(batch).log_prob(batch["action"])
    assert_close(replayed, batch["action_log_prob"])


@pytest.mark.parametrize("layer", [nn.Dropout, FunctionalDropout, StackedGRU, fitted_batch_norm])
def test_the_first_ppo_ratio_is_one_and_the_net_keeps_its_mode(layer):
    env = gauges()
    net = net_with(layer())
    policy = ts.MaskedPolicy(env, net)
    batch = rollout(env, policy)
    assert_first_ratio_is_one(policy, batch)
    batch["advantage"] = batch["value_target"] = torch.ones(24, 1)
    losses = ts.make_loss("ppo", policy)(batch)
    assert losses["loss_objective"].item() == pytest.approx(-1, abs=1e-5)
    assert not net(batch["observation"]).equal(net.eval()(batch["observation"]))


@pytest.mark.parametrize("tracked", [True, False])
def test_batch_norm_without_statistics_is_refused_in_ones_own_loop(tracked):
    env = gauges()
    policy = ts.MaskedPolicy(env, net_with(nn.BatchNorm1d(16, track_running_stats=tracked)))
    with pytest.raises(ts.SetupError, match=r"BatchNorm1d layer '1'.*nn\.LayerNorm"):
        policy.get_dist(rollout(env, policy))
    policy = ts.MaskedPolicy(env, net_with(nn.LayerNorm(16)))
    assert_first_ratio_is_one(policy, rollout(env, policy))


@pytest.mark.parametrize(
    ("algorithm", "role", "outputs"),
    [("ppo", "net", 3), ("ppo", "critic", 1), ("dqn", "net", 3), ("sac", "critic", 3)],
)
def test_train_refuses_batch_norm_that_it_would_never_fit(algorithm, role, outputs, tmp_path):
    simulator = Gauge()
    options = {**QUICK, "algorithm": algorithm, "out": tmp_path}
    with pytest.raises(ts.SetupError, match=rf"the {role} .*BatchNorm1d.*nn\.LayerNorm"):
        ts.train(simulator, **{role: net_with(nn.BatchNorm1d(16), outputs)}, **options)
    assert simulator.steps == 0
    ts.train(simulator, **{role: net_with(nn.LayerNorm(16), outputs)}, normalize=True, **options)


def test_train_keeps_fitted_statistics_and_resumes_on_a_new_copy_of_the_net(tmp_path):
    layer = fitted_batch_norm()
    mean = layer.running_mean.clone()
    ts.train(Gauge, net=net_with(layer), num_envs=2, out=tmp_path, **QUICK)
    fresh = nn.BatchNorm1d(16)
    ts.train(Gauge, net=net_with(fresh), out=tmp_path, resume=True, frames=128)
    assert_close(fresh.running_mean, mean)


def test_train_switches_off_the_dropout_inside_a_recurrent_layer(tmp_path):
    options = {**QUICK, "lr": 1e-12, "target_kl": 1.0}
    found = []
    net = net_with(StackedGRU())
    ts.train(
        Gauge(), net=net, out=tmp_path, callback=lambda now: found.append(now.figures), **options
    )
    assert max(row["kl"] for row in found) < 1e-9


@pytest.mark.parametrize("epsilon", [0, 1])
def test_a_q_policy_never_acts_on_nan(epsilon):
    simulator = Gauge(broken_from=2)
    env = ts.with_mask(simulator)
    policy = ts.MaskedQPolicy(env, epsilon=epsilon)
    for run in (lambda: env.rollout(8, policy), lambda: ts.evaluate(policy, env, episodes=2)):
        with pytest.raises(ts.SetupError, match=r"is nan.*Look for NaN in the observations"):
            run()
    assert simulator.blind_steps == 0


def test_q_learning_stops_at_the_first_nan_observation(tmp_path):
    simulator = Gauge(broken_from=2)
    with pytest.raises(ts.SetupError, match="Look for NaN in the observations"):
        ts.train(simulator, algorithm="dqn", normalize=False, out=tmp_path, **QUICK)
    assert simulator.blind_steps == 0


@pytest.mark.parametrize("kind", [ts.MaskedPolicy, ts.MaskedQPolicy])
def test_act_refuses_a_net_that_has_diverged_unless_only_a_forbidden_action_has(kind):
    net = nn.Linear(4, 3)
    net.bias.data[0] = torch.nan
    policy = kind(ts.with_mask(Gauge()), net)
    with pytest.raises(ts.SetupError, match=r"action 0 .* is nan.*diverged"):
        policy.act(np.zeros(4, np.float32))
    assert policy.act(np.zeros(4, np.float32), [False, False, True]) == 2
