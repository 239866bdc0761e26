"""Dropout, BatchNorm and NaN in a policy's net give the right result or an error."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import SoftUpdate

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


def test_a_resumed_run_refuses_batch_norm_that_was_never_fitted(tmp_path):
    layer = fitted_batch_norm()
    # What earlier releases stored, after a warning.
    options = {**QUICK, "callback": lambda now: layer.reset_running_stats()}
    ts.train(Gauge, net=net_with(layer), num_envs=2, out=tmp_path, **options)
    with pytest.raises(ts.SetupError, match=r"BatchNorm1d.*started again"):
        ts.train(Gauge, net=net_with(nn.BatchNorm1d(16)), out=tmp_path, resume=True, frames=128)
    ts.load(tmp_path, net=net_with(nn.BatchNorm1d(16))).act(np.zeros(4, np.float32))


def test_imitation_fits_batch_norm_and_train_goes_on_from_there(tmp_path):
    env = gauges()
    layer = nn.BatchNorm1d(16)
    policy = ts.MaskedPolicy(env, net_with(nn.Sequential(layer, nn.Dropout())))
    shown = rollout(env, ts.MaskedPolicy(env))
    with pytest.raises(ts.SetupError, match=r"batch\.exclude\('action_log_prob'\)"):
        policy.get_dist(shown)
    for batch in (rollout(env, None), shown.exclude("action_log_prob")):
        assert not policy.get_dist(batch).logits.equal(policy.get_dist(batch).logits)
    assert layer.num_batches_tracked == 4
    assert_first_ratio_is_one(policy, rollout(env, policy))
    ts.train(Gauge, init=policy, num_envs=2, out=tmp_path, **QUICK)


def test_train_and_load_leave_a_recurrent_layer_its_dropout_and_do_not_use_it(tmp_path):
    options = {**QUICK, "lr": 1e-12, "target_kl": 1.0}
    found = []
    layers = [StackedGRU() for _ in range(3)]
    models = {"net": net_with(layers[0]), "critic": net_with(layers[1], 1)}
    result = ts.train(
        Gauge(), **models, out=tmp_path, callback=lambda now: found.append(now.figures), **options
    )
    assert max(row["kl"] for row in found) < 1e-9
    reading = np.ones(4, np.float32)
    assert result.policy.value(reading) == result.policy.value(reading)
    ts.load(tmp_path, net=net_with(layers[2]))
    assert [layer.gru.dropout for layer in layers] == [0.5] * 3


@pytest.mark.parametrize("layer", [nn.Dropout, FunctionalDropout, StackedGRU])
def test_a_q_nets_greedy_values_and_targets_are_those_of_eval_mode(layer):
    env = gauges()
    net = net_with(layer())
    policy = ts.MaskedQPolicy(env, net)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        batch = rollout(env, policy)
        values = policy(batch.clone())["action_value"]
    assert net.training
    assert_close(values, net.eval()(batch["observation"]))
    target = 1 + 0.5 * net(batch["next", "observation"]).amax(-1, keepdim=True)
    # With the stored actions' values at 0, the error shows the target alone.
    loss = ts.make_loss("dqn", policy, gamma=0.5)
    SoftUpdate(loss, tau=0.1)
    nn.init.zeros_(net[-1].weight)
    nn.init.zeros_(net[-1].bias)
    net.train()
    loss(batch)
    assert_close(batch["td_error"], target.square())


def test_a_q_nets_batch_norm_is_fitted_by_the_loss_and_not_by_acting():
    env = ts.with_mask(gym.vector.SyncVectorEnv([Gauge]))
    layer = nn.BatchNorm1d(16)
    net = net_with(layer)
    policy = ts.MaskedQPolicy(env, net)
    batch = rollout(env, policy)
    assert layer.num_batches_tracked == 0
    loss = ts.make_loss("dqn", policy, double_dqn=True)
    SoftUpdate(loss, tau=0.5)
    losses = loss(batch)
    losses["loss"].backward()
    assert layer.num_batches_tracked == 1
    taken = net(batch["observation"]).gather(-1, batch["action"].unsqueeze(-1))
    loss(batch)
    target = 1 + 0.99 * net.eval()(batch["next", "observation"]).amax(-1, keepdim=True)
    assert_close(batch["td_error"], (taken - target).square())


def test_a_q_net_may_explore_by_its_own_noise():
    env = gauges()
    policy = ts.MaskedQPolicy(env, net_with(nn.Dropout()), epsilon=0)
    state = env.reset()
    assert not policy(state.clone())["action_value"].equal(policy(state.clone())["action_value"])


@pytest.mark.parametrize("epsilon", [0, 1])
def test_a_q_policy_refuses_an_infinite_value(epsilon, tmp_path):
    simulator = Gauge()
    net = nn.Linear(4, 3)
    net.bias.data[1] = torch.inf
    env = ts.with_mask(simulator)
    policy = ts.MaskedQPolicy(env, net, epsilon=epsilon)
    options = {**QUICK, "algorithm": "dqn", "epsilon": epsilon, "out": tmp_path}
    for run in (
        lambda: env.rollout(2, policy),
        lambda: policy.act(np.zeros(4, np.float32)),
        lambda: ts.train(simulator, net=net, **options),
    ):
        with pytest.raises(ts.SetupError, match=r"action 1 .* is inf"):
            run()
    assert simulator.steps == 0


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
