"""`train` takes the gradient of `make_loss("ppo")`, however it lays out and runs a minibatch."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import torchspecs as ts
from tests.envs.smac_toys import Original
from tests.losses.games import Market, Table
from tests.training.set_ups import built
from torchspecs.algorithms.minibatches import COUNTED
from torchspecs.algorithms.ppo import PPO
from torchspecs.networks.mlp import DefaultNetwork
from torchspecs.simulators.smac.adapter import SmacBatch
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.losses.ppo import CriticModule
from torchspecs.torchrl.policies.base import actors_of
from torchspecs.torchrl.spec import spec_of
from torchspecs.training.models import add_critics
from torchspecs.training.options import Options

SET_UPS = [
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
    "joint",
    "dependent",
    "bounds",
    "hybrid",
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


def ppo(env, policy, options):
    add_critics(spec_of(env), policy, options, None)
    return PPO(env, policy, options)


def gradient_of(*modules):
    weights = nn.ModuleList(modules).parameters()
    return torch.cat(
        [(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]
    )


def learned(algorithm, learner, batch, indices):
    """The figures and the gradient that a learner gets from these frames."""
    learner.entropy_coeff.fill_(0.3)
    backward = learner.prepare(as_batch(batch), 0, None)
    algorithm.optimizer.zero_grad()
    figures = backward(indices)
    return figures, gradient_of(algorithm.policy, learner.critic.net)


def assert_as_the_loss_in_float64(algorithm, learner, batch, indices):
    policy, critic = (
        each.double() for each in copy.deepcopy([algorithm.policy, learner.critic.net])
    )
    policy.zero_grad()
    critic.zero_grad()
    loss = ts.make_loss(
        "ppo",
        policy,
        group=learner.group.name,
        critic=CriticModule(critic, learner.group.key("state_value")),
        gamma=algorithm.options.gamma,
        lmbda=algorithm.options.lmbda,
        clip_epsilon=algorithm.options.clip,
        entropy_coeff=0.3,
        critic_coeff=0.5,
        loss_critic_type="l2",
        normalize_advantage=True,
    )
    exact = batch.apply(lambda value: value.double() if value.is_floating_point() else value)
    terms = loss(loss.value_estimator(exact).reshape(-1)[indices])
    sum(value for name, value in terms.items() if name.startswith("loss_")).backward()
    expected = gradient_of(policy, critic)
    # The first minibatch is the one that a graph is recorded on.
    learned(algorithm, learner, batch, indices.roll(1))
    figures, found = learned(algorithm, learner, batch, indices)
    assert figures["entropy"].item() == pytest.approx(terms["entropy"].item(), rel=1e-4)
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize(("central", "normalize"), [(False, True), (True, False)])
@pytest.mark.parametrize("name", [*SET_UPS, *OTHERS])
def test_the_gradient_is_that_of_the_loss_in_float64(name, central, normalize):
    env, policy = OTHERS[name]() if name in OTHERS else built(name, 3, 0)
    with torch.no_grad():
        batch = env.rollout(13, policy, break_when_any_done=False)
    for actor in actors_of(policy):
        actor.net.normalize(normalize)
        actor.net.update_statistics(as_batch(batch))
    options = Options(central_critic=central, clip=0.1, gamma=0.9, hidden=(8, 8))
    algorithm = ppo(env, policy, options)
    # Away from the weights that acted, some ratios are clipped.
    shaken(policy, 0.1)
    for learner in algorithm.learners:
        batch["next", learner.group.key("reward")].normal_()
        assert_as_the_loss_in_float64(algorithm, learner, batch, torch.randperm(batch.numel())[3:])


def test_a_batch_large_enough_for_other_kernels_and_several_passes():
    env, policy = on(Market(2, envs=300))
    batch = env.rollout(8, policy, break_when_any_done=False).detach()
    algorithm = ppo(env, policy, Options(clip=0.9))
    shaken(policy, 0.02)
    assert_as_the_loss_in_float64(algorithm, algorithm.learners[0], batch, torch.randperm(2400))


@pytest.mark.parametrize(
    "name", ["categories", "hook", "several parts", "tic-tac-toe", "hybrid", "dependent"]
)
def test_our_mlp_runs_no_module_once_it_is_recorded(name, monkeypatch):
    env, policy = built(name, 2, 0, noise=0.05)
    batch = env.rollout(8, policy, break_when_any_done=False).detach()
    (learner,) = ppo(env, policy, Options()).learners
    backward = learner.prepare(as_batch(batch), 0, None)
    backward(torch.arange(16))
    monkeypatch.setattr(DefaultNetwork, "forward", lambda *_: pytest.fail("a net was called"))
    backward(torch.arange(16).flip(0))


@pytest.mark.parametrize("name", ["own net", "tensordict net", "a GridNet, in turns"])
def test_beyond_a_net_that_runs_eagerly_the_loss_is_recorded(name, monkeypatch):
    env, policy = OTHERS[name]() if name in OTHERS else built(name, 2, 0)
    batch = env.rollout(8, policy, break_when_any_done=False).detach()
    (learner,) = ppo(env, policy, Options()).learners
    backward = learner.prepare(as_batch(batch), 0, None)
    backward(torch.arange(16))
    monkeypatch.setattr("torchspecs.algorithms.ppo.ppo_loss", lambda *_, **__: pytest.fail("ran"))
    backward(torch.arange(16).flip(0))


def test_a_normal_far_beyond_its_bounds_has_the_same_gradient():
    env, policy = built("hybrid", 3, 0, noise=0.05)
    algorithm = ppo(env, policy, Options())
    (learner,) = algorithm.learners
    head = actors_of(policy)[0].net.net.head[-1]
    for shift in (0, 30):  # The graph is recorded while its formula still holds.
        head.bias.data[learner.group.spec.mask_size] += shift
        batch = env.rollout(13, policy, break_when_any_done=False).detach()
        assert_as_the_loss_in_float64(algorithm, learner, batch, torch.randperm(batch.numel()))


def test_a_minibatch_with_one_move_or_none_has_a_finite_gradient():
    env, policy = on(Table(5))
    batch = env.rollout(3, policy).detach()
    algorithm = ppo(env, policy, Options())
    (learner,) = algorithm.learners
    estimated = ts.make_loss("ppo", policy).value_estimator(batch.clone())
    credited = estimated["agents", "credited"].any(-1).flatten()
    assert not learned(algorithm, learner, batch, (~credited).nonzero()[:1, 0])[1].any()
    _, gradient = learned(algorithm, learner, batch, credited.nonzero()[:1, 0])
    assert gradient.any()
    assert gradient.isfinite().all()


def test_a_logit_that_is_not_a_number_is_named():
    env, policy = on(Market(envs=2))
    batch = env.rollout(3, policy).detach()
    algorithm = ppo(env, policy, Options())
    algorithm.update(as_batch(batch), 0)
    next(policy.parameters()).data.fill_(torch.nan)
    with pytest.raises(ts.SetupError, match="the logit of allowed action"):
        algorithm.update(as_batch(batch), 0)


@pytest.mark.parametrize("action", [None, 8, -1], ids=["forbidden", "too large", "negative"])
def test_a_stored_action_that_its_mask_forbids_is_named(action):
    env, policy = on(Market(envs=2))
    batch = env.rollout(3, policy).detach()
    batch["action"][0, 0] = action or batch["action_mask"][0, 0].int().argmin()
    with pytest.raises(ts.IllegalActionError, match="forbidden by its stored mask"):
        ppo(env, policy, Options()).update(as_batch(batch), 0)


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
        ppo(env, policy, Options(epochs=2)).update(as_batch(batch), 0)
        assert seen == [True, True]


def test_a_frozen_layer_stays_as_it_is():
    env, net = Market(envs=2), nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.Linear(4, 8))
    policy, before = ts.MaskedPolicy(env, net), copy.deepcopy(net)
    ppo(env, policy, Options()).update(as_batch(env.rollout(3, policy).detach()), 0)
    assert [a.weight.equal(b.weight) for a, b in zip(net, before, strict=True)] == [True, False]


@pytest.mark.parametrize("make", [partial(Market, envs=2), Table], ids=["alone", "in turns"])
@pytest.mark.parametrize("own", [False, True])
def test_an_entry_that_is_no_tensor_is_passed_over(make, own):
    env, policy = on(make(), Mixing(2, 8) if own else None)
    batch = env.rollout(6, policy, break_when_any_done=False).detach()
    batch["note"] = batch["next", "note"] = "text"
    assert ppo(env, policy, Options()).update(as_batch(batch.reshape(-1, batch.shape[-1])), 0)


def test_each_move_is_learned_once_though_its_outcome_comes_batches_later(monkeypatch):
    env, policy = on(Table(5))
    steps = env.rollout(30, policy, break_when_any_done=False).detach().reshape(-1, 30)
    credited = ts.make_loss("ppo", policy).value_estimator(steps.clone())["agents", "credited"]
    algorithm, seen = ppo(env, policy, Options(epochs=1)), []
    (learner,) = algorithm.learners

    def loss(rows, original=learner._policy_loss):
        seen.extend(rows["agents", "action_log_prob"][rows[COUNTED]].tolist())
        return original(rows)

    monkeypatch.setattr(learner._policy_gradient, "_loss", loss)
    monkeypatch.setattr(learner._policy_gradient, "is_recorded", False)
    monkeypatch.setattr(learner._scores_gradient, "is_recorded", False)
    for batch in steps.split(3, 1):
        algorithm.update(as_batch(batch), 0)
    assert sorted(seen) == sorted(steps["agents", "action_log_prob"][credited].tolist())
