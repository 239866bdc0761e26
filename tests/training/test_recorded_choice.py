"""Continuous actions that are drawn by a recorded graph are those of the policy itself."""

import math

import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.training.set_ups import bandits, built
from torchspecs.envs.collect import collect
from torchspecs.errors import IllegalActionError, SetupError
from torchspecs.policy import stochastic_actor
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import act_of, actors_of


def last_bias(policy):
    return actors_of(policy)[0].net.net.head[-1].bias.data


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("shift", [0, 30], ids=["usual", "far beyond a bound"])
@pytest.mark.parametrize("name", ["hybrid", "wide bounds", "bounds"])
def test_each_action_is_within_its_limits_and_has_its_log_probability(name, shift, greedy):
    env, policy = built("hybrid" if name == "wide bounds" else name, 3, 0, noise=0.05)
    if name == "wide bounds":
        policy = ts.MaskedPolicy(env, mask_hook=ts.Bounds(lambda td: (-torch.rand(3, 2), 0.5)))
    (actor,) = actors_of(policy)
    group = actor.group
    collect(env_of(env), act_of(policy, greedy=greedy), 2)
    last_bias(policy)[group.spec.mask_size] += shift
    steps, _ = collect(env_of(env), act_of(policy, greedy=greedy), 20)
    distribution = actor.distribution(steps)
    actions = group.read_actions(steps)
    low, high = steps.get(group.bounds_key, torch.tensor([-1, 1])).unbind(-1)
    assert ((low <= actions.continuous) & (actions.continuous <= high)).all()
    expected = distribution.flat_log_prob(actions)
    torch.testing.assert_close(steps[group.log_prob_key], expected, atol=1e-3, rtol=1e-4)
    assert torch.allclose(actions.continuous, distribution.continuous.mode, atol=1e-5) == greedy


def test_a_seed_gives_the_same_values_as_without_a_graph(monkeypatch):
    env = ts.with_mask(bandits(3, spaces.Box(-1, 2, (2,))))
    policy = ts.MaskedPolicy(env)
    (actor,) = actors_of(policy)
    state = as_batch(env.reset())
    torch.manual_seed(1)
    expected = actor.group.read_actions(actor.act(state, greedy=False)).continuous
    act = act_of(policy, greedy=False)
    act(state)
    monkeypatch.setattr(
        stochastic_actor, "ActionDistribution", lambda *_, **__: pytest.fail("built")
    )
    torch.manual_seed(1)
    torch.testing.assert_close(actor.group.read_actions(act(state)).continuous, expected)


def test_scores_that_turn_nan_never_reach_the_simulator():
    env, policy = built("hybrid", 3, 0, noise=0.05)
    collect(env_of(env), act_of(policy, greedy=False), 2)
    last_bias(policy).fill_(math.nan)
    with pytest.raises((SetupError, IllegalActionError), match="nan"):
        collect(env_of(env), act_of(policy, greedy=False), 1)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_nan_observation_gives_an_error_and_no_continuous_action(has_gradients):
    env = ts.with_mask(bandits(3, spaces.Box(-1, 2, (2,))))
    state = env.reset()
    state["observation"][1] = math.nan
    with torch.set_grad_enabled(has_gradients), pytest.raises(SetupError, match=r"nan .* env 1"):
        ts.MaskedPolicy(env)(state)
