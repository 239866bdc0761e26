"""That a net is replayed shows in nothing but speed."""

import gc
import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type

import torchspecs as ts
from tests.networks.shaped_envs import Noise, box
from tests.training.set_ups import built
from torchspecs.kernels import graph_cache
from torchspecs.kernels.static_graph import StaticGraph


def vectors():
    return ts.with_mask(Noise(box(5), spaces.Discrete(3)))


def images():
    return ts.with_mask(Noise(spaces.Box(0, 255, (84, 84, 3), np.uint8), spaces.Discrete(3)))


def first_state(env):
    return env.reset().set("action_mask", torch.ones(3, dtype=torch.bool))


def assert_replayed_as_it_runs(policy, state):
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = policy(state.clone())["action_log_prob"]
        with torch.no_grad():
            torch.testing.assert_close(policy(state.clone())["action_log_prob"], expected)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)
        self.register_buffer("scale", torch.ones(3, dtype=torch.float64))

    def forward(self, x):
        return self.layer(x) * self.scale.float()


def sharper(self, x):
    return self.layer(x) * 10


@pytest.mark.parametrize(
    "replace",
    [
        lambda patch: patch.setattr(Scaled, "forward", sharper),
        lambda patch: patch.setattr(Scaled.forward, "__code__", sharper.__code__),
    ],
    ids=["assigned", "reloaded"],
)
def test_a_new_forward_takes_effect(replace, monkeypatch):
    env = vectors()
    policy, state = ts.MaskedPolicy(env, Scaled()), first_state(env)
    assert_replayed_as_it_runs(policy, state)
    replace(monkeypatch)
    assert_replayed_as_it_runs(policy, state)


def test_a_buffer_that_was_made_in_inference_mode_is_read_again():
    env = vectors()
    state = first_state(env)
    with torch.inference_mode(), set_exploration_type(ExplorationType.DETERMINISTIC):
        net = Scaled()
        policy = ts.MaskedPolicy(env, net)
        policy(state.clone())
        net.scale.mul_(10)
        expected = net(state["observation"]).log_softmax(-1).max()
        torch.testing.assert_close(policy(state.clone())["action_log_prob"], expected)


def test_an_owner_that_its_hook_refers_to_is_freed():
    class Agent:
        def __init__(self, env):
            self.policy = ts.MaskedPolicy(env, mask_hook=self.allowed)
            self.loss = ts.make_loss("ppo", self.policy)
            with torch.no_grad():
                batch = env.rollout(3, self.policy)
            self.loss(batch)

        def allowed(self, td):
            return [True] * 3

    agent = weakref.ref(Agent(vectors()))
    gc.collect()
    assert agent() is None


def test_no_graph_of_a_large_batch_is_kept(monkeypatch):
    graphs = weakref.WeakSet()
    monkeypatch.setattr(graph_cache, "StaticGraph", lambda *given: kept(StaticGraph(*given)))

    def kept(graph):
        graphs.add(graph)
        return graph

    env = images()
    policy = ts.MaskedPolicy(env)
    for count in (2, 200):
        with torch.no_grad():
            policy(env.reset().expand(count).clone())
        assert len(graphs) == 1


def test_a_net_whose_weights_are_swapped_again_and_again_is_not_recorded_each_time(monkeypatch):
    env = vectors()
    policy, state = ts.MaskedPolicy(env), first_state(env)
    others = TensorDict.from_module(ts.MaskedPolicy(env))
    for swaps in range(20):
        if swaps == 10:
            monkeypatch.setattr(graph_cache, "StaticGraph", lambda *_: pytest.fail("recorded"))
        assert_replayed_as_it_runs(policy, state)
        with others.to_module(policy):
            assert_replayed_as_it_runs(policy, state)


def test_a_net_for_images_runs_under_vmap():
    env = images()
    encoder = ts.ObservationEncoder(env)
    pictures = torch.randint(256, (2, 3, 84, 84, 3), dtype=torch.uint8)
    torch.testing.assert_close(torch.vmap(encoder)(pictures), encoder(pictures))


def test_a_seed_gives_the_same_dependent_choices_with_and_without_gradients():
    env, policy = built("dependent", 3, 0)
    states = env.reset()

    def actions(has_gradients):
        torch.manual_seed(1)
        with torch.set_grad_enabled(has_gradients):
            return [policy(states.clone())["action"].tolist() for _ in range(10)]

    assert actions(True) == actions(False)
