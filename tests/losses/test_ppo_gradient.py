"""The hand-written PPO gradient equals autograd's through TorchRL's loss, in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn

import torchspecs as ts
from tests.envs.smac_toys import Original
from tests.losses.games import Market, Table
from tests.training.set_ups import built
from torchspecs.algorithms.ppo import PPO
from torchspecs.algorithms.ppo_gradient import FusedPPO, PlainPPO
from torchspecs.policy.base import actors_of
from torchspecs.simulators.smac.adapter import SmacBatch
from torchspecs.torchrl.spec import spec_of
from torchspecs.training.models import add_critics
from torchspecs.training.options import Options

DISCRETE_SET_UPS = [
    "mask in info",
    "categories",
    "hook",
    "several parts",
    "own MLP",
    "own net",
    "tensordict net",
    "missions",
    "images",
    "dead agents",
    "two groups, in turns",
    "tic-tac-toe",
    "VMAS",
]


def tied():
    shared = nn.Linear(2, 2)
    return nn.Sequential(nn.Tanh(), shared, nn.ReLU(), shared, nn.Linear(2, 8), nn.Tanh())


class Mixing(nn.Linear):
    """Each agent's logits depend on the others' observations."""

    def forward(self, x):
        return super().forward(x + x.mean(-2, keepdim=True))


def on(env, net=None):
    return env, ts.MaskedPolicy(env, net)


def in_turns(kind):
    env = ts.make("openspiel/connect_four", num_envs=3, seed=0)
    return on(env, kind(env, hidden=(8,)))


OTHERS = {
    "a GridNet, in turns": lambda: in_turns(ts.GridNet),
    "a CandidateNet, in turns": lambda: in_turns(ts.CandidateNet),
    "one-hot": lambda: on(Market(one_hot=True, truncates=True, envs=3)),
    "random turns, truncated": lambda: on(Table(3, truncates=True)),
    "the dead are paid": lambda: on(ts.with_mask(SmacBatch([Original(), Original()]))),
    "tied layers": lambda: on(Table(), tied()),
    "two activations": lambda: on(Table(), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.ReLU())),
    "agents mixed": lambda: on(Table(), Mixing(2, 8)),
}


def shaken(module, scale):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(scale * torch.randn_like(parameter))


def in_float64(batch):
    return batch.apply(lambda value: value.double() if value.is_floating_point() else value)


def gradient_and_terms(learner, indices):
    learner.loss.zero_grad()
    terms = learner.backward(indices)
    parameters = learner.loss.parameters()
    flat = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
    losses = {name: float(value) for name, value in terms.items() if name.startswith("loss_")}
    return torch.cat(flat).double(), losses


def assert_equal_losses(loss, batch, group, indices):
    assert FusedPPO.fits(loss)
    fused, plain = FusedPPO(loss, batch), PlainPPO(copy.deepcopy(loss).double(), in_float64(batch))
    counted = plain.rows.get(group.key("credited"), None)
    assert counted is None or counted.equal(fused.rows[group.key("credited")])
    for name in ("advantage", "value_target"):
        found, expected = (one.rows[group.key(name)].double() for one in (fused, plain))
        at = ... if counted is None else counted
        torch.testing.assert_close(found[at], expected[at], atol=1e-4, rtol=1e-5)
    expected, expected_terms = gradient_and_terms(plain, indices)
    loss.forward = lambda td: pytest.fail("the plain loss ran")
    found, terms = gradient_and_terms(fused, indices)
    assert terms == pytest.approx(expected_terms, rel=1e-4, abs=1e-5)
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


def ppo(env, policy, options):
    add_critics(spec_of(env), policy, options, None)
    return PPO(env, policy, options)


@pytest.mark.parametrize("name", [*DISCRETE_SET_UPS, *OTHERS])
@settings(max_examples=3)
@given(
    seed=st.integers(0, 999),
    steps=st.integers(8, 20),
    central=st.booleans(),
    normalize=st.booleans(),
)
def test_advantages_loss_and_gradient_equal_the_plain_ones(name, seed, steps, central, normalize):
    torch.manual_seed(seed)
    env, policy = OTHERS[name]() if name in OTHERS else built(name, 3, seed)
    with torch.no_grad():
        batch = env.rollout(steps, policy, break_when_any_done=False)
    for actor in actors_of(policy):
        actor.net.normalize(normalize)
        if actor.net.normalizer:
            actor.net.normalizer.update(batch)
    options = Options(central_critic=central, entropy=0.3, clip=0.1, gamma=0.9, hidden=(8, 8))
    algorithm = ppo(env, policy, options)
    # Away from the weights that acted, some ratios are clipped.
    shaken(algorithm.losses, 0.1)
    for group, loss in zip(algorithm.groups, algorithm.losses, strict=True):
        batch["next", group.key("reward")].normal_()
        assert_equal_losses(loss, batch, group, torch.randperm(batch.numel())[3:])


def test_a_batch_large_enough_for_other_kernels_and_several_passes():
    env, policy = on(Market(2, envs=300))
    batch = env.rollout(8, policy, break_when_any_done=False).detach()
    algorithm = ppo(env, policy, Options(clip=0.9))
    shaken(algorithm.losses, 0.02)
    assert_equal_losses(algorithm.losses[0], batch, algorithm.groups[0], torch.randperm(2400))


def test_a_minibatch_with_one_move_or_none_has_a_finite_gradient():
    env, policy = on(Table(5))
    batch = env.rollout(3, policy).detach()
    learner = FusedPPO(ppo(env, policy, Options()).losses[0], batch)
    credited = learner.rows["agents", "credited"].any(-1)
    assert not gradient_and_terms(learner, (~credited).nonzero()[:1, 0])[0].any()
    gradient, _ = gradient_and_terms(learner, credited.nonzero()[:1, 0])
    assert gradient.any()
    assert gradient.isfinite().all()


@pytest.mark.parametrize("action", [None, 8, -1], ids=["forbidden", "too large", "negative"])
def test_a_stored_action_that_its_mask_forbids_is_named(action):
    env, policy = on(Market(envs=2))
    batch = env.rollout(3, policy).detach()
    batch["action"][0, 0] = action or batch["action_mask"][0, 0].int().argmin()
    with pytest.raises(ts.IllegalActionError, match="forbidden by its stored mask"):
        ppo(env, policy, Options()).update(batch, 0)


def test_a_hook_on_a_layer_or_a_weight_still_runs():
    env, seen = Market(envs=2), []
    for attach in (
        lambda net: net.register_forward_hook(lambda *_: seen.append(torch.is_grad_enabled())),
        lambda net: net.weight.register_hook(lambda gradient: seen.append(True)),
    ):
        attach(net := nn.Linear(2, 8))
        policy = ts.MaskedPolicy(env, net)
        batch = env.rollout(3, policy).detach()
        seen.clear()
        ppo(env, policy, Options(epochs=2)).update(batch, 0)
        assert seen == [True, True]


def test_a_frozen_layer_stays_as_it_is():
    env, net = Market(envs=2), nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.Linear(4, 8))
    policy, before = ts.MaskedPolicy(env, net), copy.deepcopy(net)
    ppo(env, policy, Options()).update(env.rollout(3, policy).detach(), 0)
    assert [a.weight.equal(b.weight) for a, b in zip(net, before, strict=True)] == [True, False]


@pytest.mark.parametrize("name", ["joint", "dependent", "bounds"])
def test_other_action_spaces_take_the_plain_loss(name):
    env, policy = built(name, 2, 0)
    assert not FusedPPO.fits(ppo(env, policy, Options()).losses[0])
