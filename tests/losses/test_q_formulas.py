"""Each formula of the off-policy losses, against NumPy in float64."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import softmax, xlogy
from torchrl.modules import QMixer

import torchspecs as ts
from tests.losses.games import Market
from torchspecs.algorithms.dqn import double_q
from torchspecs.algorithms.qmix import qmix_mix
from torchspecs.algorithms.sac import soft_value, temperature_loss
from torchspecs.algorithms.td import td_loss, td_target
from torchspecs.algorithms.vdn import vdn_sum
from torchspecs.masks.constraints import Constraints


@pytest.fixture
def random():
    return np.random.default_rng(0)


def tensors(*arrays):
    return [torch.from_numpy(a) if a.dtype == bool else torch.from_numpy(a).float() for a in arrays]


def assert_near(found, expected):
    np.testing.assert_allclose(found.detach(), expected, rtol=1e-5, atol=1e-5)


def test_a_td_target_bootstraps_unless_the_episode_has_terminated(random):
    reward, next_value = random.normal(size=(2, 20))
    terminated = random.random(20) < 0.5
    expected = [
        r if end else r + 0.9 * v for r, v, end in zip(reward, next_value, terminated, strict=True)
    ]
    next_value[terminated] = np.nan
    assert_near(td_target(*tensors(reward, next_value, terminated), 0.9), expected)


@pytest.mark.parametrize(
    ("distance", "of_error"),
    [
        ("l1", np.abs),
        ("l2", np.square),
        ("smooth_l1", lambda error: np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5)),
    ],
)
def test_the_td_loss_is_a_weighted_mean_distance(random, distance, of_error):
    value, target = random.normal(size=(2, 20))
    weight = random.random(20)
    expected = np.average(of_error(value - target), weights=weight)
    assert_near(td_loss(*tensors(value, target, weight), distance), expected)
    assert td_loss(*tensors(value, target, 0 * weight), distance) == 0


def test_double_q_takes_the_targets_value_of_the_online_nets_best_allowed_action(random):
    online, target = random.normal(size=(2, 20, 7))
    mask = random.random((20, 7)) < 0.5
    mask[:, [1, 5]] = True
    online_q, target_q, allowed = tensors(online, target, mask)
    value, best = double_q(online_q, target_q, (3, 4), Constraints(allowed))
    for row in range(20):
        actions = [list(a) for a in product(range(3), range(3, 7)) if mask[row, list(a)].all()]
        action = actions[np.argmax([online[row, a].sum() for a in actions])]
        assert best[row].tolist() == [action[0], action[1] - 3]
        assert_near(value[row], target[row, action].sum())


def test_vdn_sums_the_values_of_those_who_act(random):
    acting = random.random((20, 3)) < 0.5
    values = np.where(acting, random.normal(size=(20, 3)), np.nan)
    assert_near(vdn_sum(*tensors(values, acting)), np.nansum(values, -1))


def test_qmix_mixes_through_weights_that_are_never_negative(random):
    shapes = [(20, 3), (20, 3, 4), (20, 4), (20, 4), (20,)]
    values, w1, b1, w2, b2 = (random.normal(size=shape) for shape in shapes)
    hidden = np.einsum("ba,bah->bh", values, abs(w1)) + b1
    expected = np.einsum("bh,bh->b", np.where(hidden > 0, hidden, np.expm1(hidden)), abs(w2)) + b2
    assert_near(qmix_mix(*tensors(values, w1, b1, w2, b2)), expected)


def test_the_default_mixer_has_the_weights_and_the_results_of_torchrls():
    ours = ts.make_loss("qmix", ts.MaskedQPolicy(Market(3))).mixer_network.mixer
    theirs = QMixer((6,), 32, 3, "cpu")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    values, state = torch.randn(5, 3), torch.randn(5, 6)
    torch.testing.assert_close(ours(values, state), theirs(values[..., None], state)[..., 0])


def test_a_soft_value_is_the_expected_lower_q_plus_the_entropy_bonus(random):
    logits = random.normal(size=(20, 5))
    q = random.normal(size=(2, 20, 5))
    mask = random.random((20, 5)) < 0.5
    mask[:, 2] = True
    probs = softmax(np.where(mask, logits, -np.inf), -1)
    entropy = -xlogy(probs, probs).sum(-1)
    found = soft_value(*tensors(logits, mask, np.where(mask, q, np.nan)), 0.3, (5,))
    assert_near(found[0], (probs * q.min(0)).sum(-1) + 0.3 * entropy)
    assert_near(found[1], entropy)


def test_the_temperature_rises_while_the_entropy_is_below_its_target():
    log_alpha, entropy = (torch.tensor(value, requires_grad=True) for value in (-1.0, 0.2))
    temperature_loss(log_alpha, entropy, torch.tensor(0.5)).backward()
    assert_near(log_alpha.grad, 0.2 - 0.5)
    assert entropy.grad is None
