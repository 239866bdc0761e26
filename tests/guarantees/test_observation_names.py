"""A network sees an env's observation, even one that is named like TorchRL's bookkeeping."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.envs import (
    ExplorationType,
    GymWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)

import torchspecs as ts

QUICK = {"frames": 64, "steps": 16, "num_envs": 2, "eval_episodes": 2}


class Cue(gym.Env):
    """Pays for repeating a cue, which it shows under `name`."""

    def __init__(self, name="step_count"):
        self.name = name
        self.action_space = gym.spaces.Discrete(2)
        box = gym.spaces.Box(-1, 1, (1,))
        self.observation_space = gym.spaces.Dict({"still": box, name: box})

    def showing(self, cue):
        return {"still": np.ones(1, np.float32), self.name: np.array([cue], np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.showing(self.cue), {}

    def step(self, action):
        return self.showing(0), float(action == self.cue), True, False, {}


def through_torchrl(name):
    return GymWrapper(Cue(name), categorical_action_encoding=True)


def depends_on(policy, env, name):
    td = env.reset()
    changed = td.clone().set(name, td[name] + 1)
    return not torch.equal(policy.get_dist(td).entropy(), policy.get_dist(changed).entropy())


def sharpened(policy):
    """Fresh scores are so near 0 that the entropy hides a change of them."""
    for weight in policy.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return policy


@pytest.mark.parametrize("name", ["step_count", "episode_reward", "info"])
@pytest.mark.parametrize("route", [Cue, through_torchrl])
def test_a_new_policy_sees_the_observation(route, name):
    env = ts.with_mask(route(name))
    assert depends_on(sharpened(ts.MaskedPolicy(env)), env, name)


def test_it_does_so_in_a_batch_of_workers_too():
    env = ts.with_mask(SerialEnv(2, partial(through_torchrl, "step_count")))
    assert depends_on(sharpened(ts.MaskedPolicy(env)), env, "step_count")


@pytest.mark.parametrize(
    ("name", "kind"), [("step_count", StepCounter), ("episode_reward", RewardSum)]
)
def test_torchrls_own_counters_stay_out_of_the_network(name, kind):
    env = ts.with_mask(TransformedEnv(through_torchrl("cue"), kind()))
    assert not depends_on(sharpened(ts.MaskedPolicy(env)), env, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step_count", "info"])
def test_the_cue_is_learned_stored_and_exported(name, tmp_path):
    make = partial(Cue, name)
    result = ts.train(make, frames=2000, steps=8, num_envs=16, lr=1e-2, out=tmp_path)
    assert result.mean_return == 1
    for policy in (ts.load(tmp_path), ts.load(tmp_path, env=make())):
        assert [policy.act(make().showing(cue)) for cue in (0, 1)] == [0, 1]
    ts.export_onnx(result.policy, tmp_path / "cue.onnx")


def test_a_step_count_may_reach_the_size_of_its_space_as_time_runs_out(tmp_path):
    class Clock(gym.Env):
        action_space = gym.spaces.Discrete(2)
        observation_space = gym.spaces.Dict(step_count=gym.spaces.Discrete(3))

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return {"step_count": 0}, {}

        def step(self, action):
            self.steps += 1
            return {"step_count": self.steps}, 1.0, False, self.steps == 3, {}

    result = ts.train(Clock, out=tmp_path, **QUICK)
    assert result.mean_return == 3
    assert ts.evaluate(ts.load(tmp_path, env=Clock()), Clock(), episodes=2).mean_return == 3
    ts.export_onnx(result.policy, tmp_path / "clock.onnx")


def test_the_name_that_restarts_a_memory_is_refused_until_it_is_left_out(tmp_path):
    with pytest.raises(ts.SpecError, match=r"'is_init'.*mlp_keys=\['still'\]"):
        ts.train(partial(Cue, "is_init"), out=tmp_path / "refused", **QUICK)
    ts.train(partial(Cue, "is_init"), mlp_keys=["still"], out=tmp_path / "run", **QUICK)


class Counted(Cue):
    """Has a table and a board too, for the shaped networks."""

    def __init__(self):
        self.action_space = gym.spaces.Discrete(20)
        shapes = {"jobs": (20, 2), "board": (2, 4, 5), "step_count": (1,)}
        self.observation_space = gym.spaces.Dict(
            {name: gym.spaces.Box(0, 1, shape) for name, shape in shapes.items()}, seed=0
        )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


def uncounted():
    return gym.wrappers.FilterObservation(Counted(), ["board", "jobs"])


def with_an_encoder(env):
    encoder = ts.ObservationEncoder(env)
    head = torch.nn.Linear(encoder.out_features, 20)
    return ts.MaskedPolicy(env, torch.nn.Sequential(encoder, head))


@pytest.mark.parametrize(
    "build",
    [
        ts.MaskedPolicy,
        lambda env: ts.MaskedPolicy(env, recurrent="gru"),
        lambda env: ts.MaskedPolicy(env, recurrent="lstm"),
        lambda env: ts.MaskedPolicy(env, ts.CandidateNet(env, "jobs", hidden=(8, 4))),
        lambda env: ts.MaskedPolicy(env, ts.GridNet(env, hidden=(8, 4))),
    ],
    ids=["mlp", "gru", "lstm", "candidates", "grid"],
)
def test_weights_that_were_trained_without_it_keep_their_inputs(build):
    env = ts.with_mask(Counted())
    narrow = sharpened(build(ts.with_mask(uncounted())))
    policy = build(env)
    held_by_an_optimiser = list(policy.parameters())
    policy.load_state_dict(narrow.state_dict())
    td = env.reset()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert policy(td.clone())["action_log_prob"] == narrow(td.clone())["action_log_prob"]
    assert list(map(id, policy.parameters())) == list(map(id, held_by_an_optimiser))


def test_a_net_of_ones_own_that_was_built_without_it_is_told_how_to_leave_it_out():
    env = ts.with_mask(Counted())
    without = ts.with_mask(uncounted())
    weights = with_an_encoder(without).state_dict()
    with pytest.raises(ts.RunError, match=r"'step_count'.*FilterObservation"):
        with_an_encoder(env).load_state_dict(weights)
    with_an_encoder(without).load_state_dict(weights)
    with pytest.raises(ts.SetupError, match=r"'step_count'.*FilterObservation"):
        ts.MaskedPolicy(env, torch.nn.Linear(80, 20))(env.reset())
    assert "action" in ts.MaskedPolicy(without, torch.nn.Linear(80, 20))(without.reset())
