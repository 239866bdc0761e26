"""The shaped networks are replayed in acting and in learning, and give what their modules give."""

import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.networks.shaped_envs import Noise, box
from torchspecs.algorithms.gradient import Gradient
from torchspecs.envs.collect import collect
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import act_of, actor_of


def noise(shape, actions):
    return lambda: ts.with_mask(Noise(box(*shape), spaces.Discrete(actions)))


CASES = {
    "rows": (noise((6, 3), 6), ts.CandidateNet),
    "rows and a no-op": (noise((6, 3), 7), ts.CandidateNet),
    "columns": (noise((6, 7, 3), 7), ts.GridNet),
    "cells and a pass": (noise((14, 14, 2), 197), ts.GridNet),
    "turns": (lambda: ts.make("pettingzoo/connect_four", num_envs=3, seed=0), ts.GridNet),
}


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_net_gives_its_modules_chances_and_gradients(case, monkeypatch):
    make_env, kind = CASES[case]
    env = make_env()
    policy = ts.MaskedPolicy(env, kind(env))
    actor = actor_of(policy)
    group = actor.group
    for weight in policy.parameters():
        weight.data += 0.1 * torch.randn_like(weight)

    def log_probs(steps):
        found = actor.distribution(steps).flat_log_prob(group.read_actions(steps))
        return found * steps.get(group.active_key, 1)

    def steps():
        stored = collect(env_of(env), act_of(policy), 8)[0]
        return stored.reshape(stored.numel())

    gradient = Gradient(lambda batch: (log_probs(batch).mean(), {}), [actor.net])
    gradient.backward(steps())
    policy.zero_grad()
    with monkeypatch.context() as patch:
        patch.delattr(kind, "_encode")
        batch = steps()
        gradient.backward(batch)
    expected = log_probs(batch)
    stored = batch[group.log_prob_key] * batch.get(group.active_key, 1)
    torch.testing.assert_close(stored, expected, rtol=1e-4, atol=1e-4)
    weights = list(policy.parameters())
    gradients = torch.autograd.grad(expected.mean(), weights, allow_unused=True)
    torch.testing.assert_close([each.grad for each in weights], gradients, rtol=1e-3, atol=1e-4)
