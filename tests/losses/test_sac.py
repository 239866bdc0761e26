import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from scipy.special import softmax, xlogy
from torch import nn

import torchspecs as ts
from tests.losses.games import Constant, Market, exact, gradients, linear, play, taken
from tests.toys import Bandit

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
GAMMA, ALPHA = 0.9, 0.3


def soft_value(actor, critics, td):
    probs = softmax(np.where(td["action_mask"], linear(actor, td["observation"]), -np.inf), -1)
    values = np.minimum(*(linear(critic, td["observation"]) for critic in critics))
    entropy = -xlogy(probs, probs).sum(-1)
    return (probs * values).sum(-1) + ALPHA * entropy, entropy


@pytest.mark.parametrize("agents", [None, 3])
@pytest.mark.parametrize("one_hot", [False, True])
def test_losses_match_a_float64_reference(agents, one_hot):
    env, actor = Market(agents, one_hot=one_hot), nn.Linear(2, 8)
    critics = [nn.Linear(2, 8), nn.Linear(2, 8)]
    policy = ts.MaskedPolicy(env, actor)
    options = {"gamma": GAMMA, "alpha_init": ALPHA, "loss_function": "l2"}
    loss = ts.make_loss("sac", policy, critic=critics, target_entropy_weight=0.5, **options)
    old_critics = copy.deepcopy(critics)
    for critic in critics:
        critic.reset_parameters()
    batch = play(env, policy)
    now, then = (td["agents"] if agents else td for td in (batch, batch["next"]))
    goes_on = 1 - exact(batch["next", "terminated"] if agents else then["terminated"][..., 0])
    target = (
        exact(then["reward"][..., 0]) + GAMMA * goes_on * soft_value(actor, old_critics, then)[0]
    )
    action = now["action"].long().argmax(-1) if one_hot else now["action"]
    errors = [taken(linear(critic, now["observation"]), action) - target for critic in critics]
    value, entropy = soft_value(actor, critics, now)
    expected = {
        "loss_qvalue": sum((error**2).mean() for error in errors),
        "loss_actor": -value.mean(),
        "loss_alpha": math.log(ALPHA) * (entropy.mean() - 0.5 * math.log(3)),
        "alpha": ALPHA,
        "entropy": entropy.mean(),
        "target_entropy": 0.5 * math.log(3),
    }
    assert {k: v.item() for k, v in loss(batch).items()} == pytest.approx(expected, rel=1e-5)


def test_each_loss_trains_its_own_parameters_alone():
    env = Market()
    policy = ts.MaskedPolicy(env)
    loss = ts.make_loss("sac", policy)
    out = loss(play(env, policy))
    owners = {
        "actor": "actor_network_params",
        "qvalue": "qvalue_network_params",
        "alpha": "log_alpha",
    }
    for name, owner in owners.items():
        loss.zero_grad()
        out[f"loss_{name}"].backward(retain_graph=True)
        reached = {
            k.split(".")[0] for k, weight in loss.named_parameters() if weight.grad is not None
        }
        assert reached == {owner}


@given(st.floats(width=32), st.floats(width=32))
def test_a_forbidden_logit_or_value_changes_nothing_and_gets_no_gradient(logit, value):
    env, actor = Market(envs=2), Constant(list(range(8)))
    critic = Constant(list(range(8)))
    policy = ts.MaskedPolicy(env, actor, mask_hook=lambda td: torch.arange(8) != 6)
    batch, results = play(env, policy, 3), []
    for fills in ((0.0, 0.0), (logit, value)):
        actor.values.data[6], critic.values.data[6] = fills
        loss = ts.make_loss("sac", policy, critic=critic)
        results.append(gradients(loss, batch))
    loss(batch)["loss_actor"].backward()
    assert torch.equal(*results)
    assert actor.values.grad[6] == 0


def test_target_entropy_follows_each_states_allowed_actions():
    env = ts.with_mask(Bandit(spaces.Discrete(4), length=9))
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: [True, False, True, False])
    loss, batch = ts.make_loss("sac", policy), play(env, policy, 2)
    assert loss(batch)["target_entropy"].item() == pytest.approx(0.98 * math.log(2))
    batch["action_mask"][0] = True
    assert loss(batch)["target_entropy"].item() == pytest.approx(0.98 * math.log(2 * 4) / 2)


def test_allowed_logits_near_minus_twenty_give_no_illegal_action():
    env = ts.with_mask(Bandit(spaces.Discrete(4), length=9), lambda td: [True, False, True, False])
    policy = ts.MaskedPolicy(env, Constant([-20, 0, -20, 0]))
    batch = play(env, policy, 50)
    out = ts.make_loss("sac", policy, critic=[Constant([1, 50, 1, 50])])(batch)
    assert set(batch["action"].tolist()) == {0, 2}
    assert out["loss_actor"].item() == pytest.approx(-1 - math.log(2))


def test_several_branches_add_up_under_the_more_wary_critic():
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 2]), length=9))
    policy = ts.MaskedPolicy(env, Constant([0] * 5), mask_hook=lambda td: [1, 0, 1, 1, 1])
    critics = [Constant([10, 99, 12, -10, -8]), Constant([0, 99, 2, 2, 4])]
    loss = ts.make_loss("sac", policy, critic=critics, gamma=GAMMA, loss_function="l1")
    batch = play(env, policy, 1)
    batch["action"] = torch.tensor([[0, 0]])
    out, worth = loss(batch), 11 - 9 + math.log(4)
    assert out["loss_actor"].item() == pytest.approx(-worth)
    assert out["loss_qvalue"].item() == pytest.approx(2 * GAMMA * worth - 0 - 2)


def test_one_critic_gets_a_twin_with_other_weights():
    critic = nn.Linear(2, 8)
    loss = ts.make_loss("sac", ts.MaskedPolicy(Market()), critic=critic, fixed_alpha=True)
    first, second = (runner.net for runner in loss.qvalue_network)
    assert first is critic
    assert not torch.equal(first.weight, second.weight)
    assert "log_alpha" not in dict(loss.named_parameters())
