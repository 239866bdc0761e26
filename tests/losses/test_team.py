import copy

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Unbounded
from torchrl.modules import QMixer, VDNMixer

import torchspecs as ts
from tests.losses.games import Market, best_allowed, exact, gradients, linear, play, taken

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
GAMMA = 0.9


def qmix(mixer, values, state):
    """The QMIX network, in float64."""
    state = state.flatten(-2)
    first = np.abs(linear(mixer.hyper_w_1, state)).reshape(*values.shape, -1)
    hidden = (values[..., None] * first).sum(-2) + linear(mixer.hyper_b_1, state)
    hidden = np.where(hidden > 0, hidden, np.expm1(hidden))
    offset = linear(mixer.V[2], torch.from_numpy(linear(mixer.V[0], state)).relu())[..., 0]
    return (hidden * np.abs(linear(mixer.hyper_w_final, state))).sum(-1) + offset


@pytest.mark.parametrize("form", ["vdn", "stateless mixer", "mixer", "tensordict mixer"])
def test_loss_matches_a_float64_reference(form):
    env, net, mixer = Market(3), nn.Linear(2, 8), QMixer((3, 2), 4, 3, "cpu")
    policy = ts.MaskedQPolicy(env, net, epsilon=0.5)
    keys = [("agents", "chosen_action_value"), ("agents", "observation")]
    options = {
        "vdn": {},
        "stateless mixer": {"mixer": VDNMixer(3, "cpu")},
        "mixer": {"mixer": mixer},
        "tensordict mixer": {"mixer": TensorDictModule(mixer, keys, ["chosen_action_value"])},
    }[form]
    loss = ts.make_loss("qmix" if options else "vdn", policy, gamma=GAMMA, **options)
    old_net, old_mixer = copy.deepcopy((net, mixer))
    for weight in [*net.parameters(), *mixer.parameters()]:
        weight.data += 0.1 * torch.randn_like(weight)
    batch = play(env, policy)
    now, then = batch["agents"], batch["next", "agents"]
    values = taken(linear(net, now["observation"]), now["action"])
    future = best_allowed(linear(old_net, then["observation"]), then["action_mask"])
    if form in ("vdn", "stateless mixer"):
        value, future = values.sum(-1), future.sum(-1)
    else:
        value = qmix(mixer, values, now["observation"])
        future = qmix(old_mixer, future, then["observation"])
    goes_on = 1 - exact(batch["next", "terminated"][..., 0])
    error = value - exact(then["reward"]).mean((-1, -2)) - GAMMA * goes_on * future
    assert loss(batch)["loss"].item() == pytest.approx((error**2).mean(), rel=1e-5)


def with_dead_agent(batch, flag):
    """Agent 2 is out throughout, with nothing allowed."""
    dead = (torch.arange(3) == 2).expand(*batch.shape, 3)
    for td in (batch["agents"], batch["next", "agents"]):
        td["action_mask"] = td["action_mask"] & ~dead[..., None]
        if flag == "active":
            td["active"] = ~dead
        else:
            td["done"] = td["terminated"] = dead[..., None]
    return batch


@pytest.mark.parametrize("name", ["iql", "vdn", "qmix", "sac"])
@pytest.mark.parametrize("flag", ["active", "done"])
def test_a_dead_agent_adds_nothing(name, flag):
    env = Market(3)
    policy = (ts.MaskedPolicy if name == "sac" else ts.MaskedQPolicy)(env)
    loss, batch = ts.make_loss(name, policy), with_dead_agent(play(env, policy), flag)
    before = gradients(loss, batch)
    batch["agents", "action"][..., 2] = -1
    batch["agents", "observation"][..., 2, :] = 1e3
    batch["next", "agents", "observation"][..., 2, :] = -1e3
    if flag == "done":
        batch["next", "agents", "reward"][..., 2, :] = torch.nan
    assert before.isfinite().all()
    torch.testing.assert_close(gradients(loss, batch), before)


@pytest.mark.parametrize(("name", "share"), [("iql", 1), ("vdn", 2 / 3)])
def test_a_group_with_a_dead_agent_learns_as_one_without_it(name, share):
    net = nn.Linear(2, 8)
    three, two = (ts.make_loss(name, ts.MaskedQPolicy(Market(n), net)) for n in (3, 2))
    batch = play(ts.with_mask(Market(3)))
    smaller = batch.clone()
    for key in ("agents", ("next", "agents")):
        smaller[key] = batch[key][:, :, :2]
    # A team's reward is the mean over all of it.
    smaller["next", "agents", "reward"] = smaller["next", "agents", "reward"] * share
    torch.testing.assert_close(
        gradients(three, with_dead_agent(batch, "done")), gradients(two, smaller)
    )


def test_the_team_bootstraps_from_the_survivors_of_a_step():
    env, net = Market(3), nn.Linear(2, 8)
    policy = ts.MaskedQPolicy(env, net)
    batch = play(env, policy, 1)
    now, then = batch["agents"], batch["next", "agents"]
    then["done"] = then["terminated"] = (torch.arange(3) == 2).expand(16, 1, 3)[..., None]
    future = best_allowed(linear(net, then["observation"]), then["action_mask"])[..., :2].sum(-1)
    value = exact(now["chosen_action_value"]).sum((-1, -2))
    error = value - exact(then["reward"]).mean((-1, -2)) - GAMMA * future
    loss = ts.make_loss("vdn", policy, gamma=GAMMA)
    assert loss(batch)["loss"].item() == pytest.approx((error**2).mean(), rel=1e-5)


def test_a_team_whose_end_is_unclear_is_refused():
    env = Market(3)
    policy = ts.MaskedQPolicy(env)
    batch = play(env, policy, 2)
    then = batch["next", "agents"]
    then["active"] = torch.zeros(16, 2, 3, dtype=torch.bool)
    for_one_step = torch.tensor([[True, True, False], [False, False, False]])
    then["done"] = then["terminated"] = for_one_step.expand(16, 2, 3)[..., None]
    with pytest.raises(ts.SetupError, match="unclear whether the team's episode is over"):
        ts.make_loss("vdn", policy)(batch)


def test_the_default_mixer_reads_the_envs_state():
    env = Market(3)
    batch = play(ts.with_mask(Market(3)))
    env.observation_spec = env.observation_spec.clone().set("state", Unbounded((16, 5)))
    batch["state"], batch["next", "state"] = torch.randn(2, *batch.shape, 5)
    loss = ts.make_loss("qmix", ts.MaskedQPolicy(env))
    before = loss(batch)["loss"]
    batch["state"] += 1
    assert loss(batch)["loss"] != before
