import pytest
import torch
from gymnasium import spaces
from torch import nn
from torchrl.objectives import ClipPPOLoss, LossModule, ValueEstimators

import torchspecs as ts
from tests.losses.games import Market, gradients, play
from tests.toys import Bandit

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def policy_for(name, env, **options):
    return (ts.MaskedPolicy if name in ("ppo", "sac") else ts.MaskedQPolicy)(env, **options)


@pytest.mark.parametrize("name", ["ppo", "iql", "vdn", "qmix", "sac"])
def test_a_loss_trains_one_group_of_several(name):
    env = ts.make("vmas/simple_push", num_envs=2, seed=0)
    policy = policy_for(name, env)
    with pytest.raises(ts.SetupError, match="several groups"):
        ts.make_loss(name, policy)
    loss = ts.make_loss(name.upper(), policy, group="adversary")
    assert isinstance(loss, ClipPPOLoss if name == "ppo" else LossModule)
    assert gradients(loss, play(env, policy, 3)).isfinite().all()
    shared = set(policy.parameters()) & set(loss.parameters())
    assert shared == set(policy.for_group("adversary").parameters())


def test_the_ppo_ratio_starts_at_one_under_a_random_hook():
    env = Market(masked=False)

    def hook(td):
        return torch.rand(*td.shape, 8).argsort(-1) < 4

    policy = ts.MaskedPolicy(env, nn.Linear(2, 8), mask_hook=hook)
    loss, batch = ts.make_loss("ppo", policy), play(env, policy)
    loss.value_estimator(batch)
    out = loss(batch)
    assert out["kl_approx"].abs().max() < 1e-6
    assert out["loss_objective"].item() == pytest.approx(
        -batch["advantage"].mean().item(), rel=1e-5
    )


@pytest.mark.parametrize("name", ["dqn", "qmix", "sac"])
def test_default_parts_follow_the_policys_dtype(name):
    env = Market(2)
    policy = policy_for(name, env).double()
    assert gradients(ts.make_loss(name, policy), play(env, policy)).dtype == torch.float64


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("qmx", {}, ts.UnknownNameError, "Did you mean 'qmix'"),
        ("dqn", {"double": True}, ts.SetupError, "Did you mean 'double_dqn'"),
        ("ppo", {"clip_eps": 0.1}, ts.SetupError, "Did you mean 'clip_epsilon'"),
        ("dqn", {"gamma": 99}, ts.SetupError, "gamma is 99"),
        ("dqn", {"loss_function": "huber"}, ts.SetupError, "smooth_l1"),
        ("dqn", {"double_dqn": True, "delay_value": False}, ts.SetupError, "target network"),
        ("vdn", {}, ts.SpecError, "no agent axis"),
        ("sac", {"alpha_init": 0}, ts.SetupError, "above 0"),
        ("sac", {"target_entropy_weight": 2}, ts.SetupError, "from 0 to 1"),
        ("sac", {"critic": []}, ts.SetupError, "critic is empty"),
    ],
)
def test_a_wrong_argument_is_named(name, options, error, words):
    with pytest.raises(error, match=words):
        ts.make_loss(name, policy_for(name, Market()), **options)


@pytest.mark.parametrize(("name", "other"), [("dqn", "sac"), ("sac", "dqn"), ("ppo", "dqn")])
def test_the_wrong_kind_of_policy_is_refused(name, other):
    with pytest.raises(ts.SetupError, match=r"needs a ts\.Masked"):
        ts.make_loss(name, policy_for(other, Market()))


@pytest.mark.parametrize(
    ("space", "rule", "words"),
    [
        (spaces.Box(-1, 1, (2,)), None, "torchrl.objectives.SACLoss"),
        (spaces.MultiDiscrete([2, 2]), ts.Joint(lambda td: [[1, 0], [1, 1]]), "ties the branches"),
    ],
)
def test_sac_says_which_spaces_it_cannot_take(space, rule, words):
    with pytest.raises(ts.SpecError, match=words):
        ts.make_loss("sac", ts.MaskedPolicy(ts.with_mask(Bandit(space), rule)))


def test_another_value_estimator_is_refused():
    loss = ts.make_loss("dqn", ts.MaskedQPolicy(Market()))
    with pytest.raises(ts.SetupError, match="MultiStep"):
        loss.make_value_estimator(ValueEstimators.TDLambda)


@pytest.mark.parametrize(
    "key",
    ["next", "action_mask", *(("next", k) for k in ("action_mask", "reward", "terminated"))],
)
def test_a_batch_that_lost_an_entry_is_refused(key):
    env = Market()
    policy = ts.MaskedQPolicy(env)
    with pytest.raises(ts.SetupError, match=key if isinstance(key, str) else key[-1]):
        ts.make_loss("dqn", policy)(play(env, policy).exclude(key))
