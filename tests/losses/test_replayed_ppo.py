"""The PPO loss gives what its plain definition gives, whatever changes between its calls."""

import copy
import gc
import weakref

import pytest
import torch
from gymnasium import spaces
from torch import nn

import torchspecs as ts
from tests.losses.games import total
from tests.networks.shaped_envs import Noise, box
from torchspecs.torchrl.losses.ppo import GroupPPOLoss


def noise(actions):
    return lambda: ts.with_mask(Noise(box(5), actions))


ENVS = {
    "categories": lambda: ts.make("gym/Taxi-v4", num_envs=3, seed=0),
    "branches": noise(spaces.MultiDiscrete([3, 4])),
    "continuous": lambda: ts.make("gym/Pendulum-v1", num_envs=3, seed=0),
    "turns": lambda: ts.make("pettingzoo/tictactoe_v3", num_envs=3, seed=0),
}


def loss_and_batch(name="categories", **options):
    env = ENVS[name]()
    policy = ts.MaskedPolicy(env)
    loss = ts.make_loss("ppo", policy, **options)
    with torch.no_grad():
        batch = loss.value_estimator(env.rollout(12, policy, break_when_any_done=False))
        for weight in loss.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return loss, batch.reshape(-1)


def outputs_and_gradients(loss, batch):
    out = loss(batch)
    summed = sum(value.sum() for key, value in out.items() if key.startswith("loss"))
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    return out.to_dict(), torch.autograd.grad(summed, weights, allow_unused=True)


def assert_as_defined(loss, batch):
    found = outputs_and_gradients(loss, batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GroupPPOLoss, "_fast_terms", GroupPPOLoss._terms)
        torch.testing.assert_close(found, outputs_and_gradients(loss, batch))


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize(
    "options", [{}, {"normalize_advantage": True, "reduction": "none", "entropy_bonus": False}]
)
def test_the_replayed_loss_equals_its_definition(name, options):
    loss, batch = loss_and_batch(name, **options)
    assert "Replay" in loss(batch)["loss_objective"].grad_fn.name()
    optimiser = torch.optim.Adam(loss.parameters(), 1e-2)
    for minibatch in batch.split(6):
        assert_as_defined(loss, minibatch)
        optimiser.zero_grad()
        total(loss(minibatch)).sum().backward()
        optimiser.step()


def layers(loss):
    return [part for part in loss.actor_network.modules() if isinstance(part, nn.Linear)]


def halve_the_critics_error(loss):
    own = loss.loss_critic
    loss.loss_critic = lambda td: (own(td)[0] * next(shares), None, None)
    shares = iter([0.5, 0.5, 0.25, 0.25])


CHANGES = {
    "a coefficient": lambda loss: loss.entropy_coeff.fill_(0.5),
    "a new buffer": lambda loss: setattr(loss, "clip_epsilon", torch.tensor(1e-3)),
    "a setting": lambda loss: setattr(loss, "loss_critic_type", "l2"),
    "a key": lambda loss: loss.set_keys(advantage="value_target"),
    "a frozen layer": lambda loss: layers(loss)[0].requires_grad_(False),
    "a hook": lambda loss: layers(loss)[0].register_forward_hook(lambda *call: call[2] * 2),
    "a method": halve_the_critics_error,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_obeyed(change):
    loss, batch = loss_and_batch()
    assert_as_defined(loss, batch)
    CHANGES[change](loss)
    assert_as_defined(loss, batch)
    assert_as_defined(loss, batch)


def test_broken_weights_are_named_after_the_loss_was_recorded():
    loss, batch = loss_and_batch()
    loss(batch)
    layers(loss)[-1].bias.data.fill_(torch.nan)
    with pytest.raises(ts.SetupError, match=r"(?i)nan"):
        loss(batch)


def test_a_loss_that_was_used_can_be_copied_and_freed():
    loss, batch = loss_and_batch()
    loss(batch)
    twin = copy.deepcopy(loss)
    layers(twin)[-1].bias.data[0] += 1
    assert_as_defined(twin, batch)
    alive = weakref.ref(loss)
    del loss
    gc.collect()
    assert alive() is None
