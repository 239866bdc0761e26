import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.postprocs import MultiStep
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import GRUModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate, SoftUpdate

import torchspecs as ts
from tests.losses.games import Constant, Market, best_allowed, exact, gradients, linear, play, taken
from tests.toys import Bandit

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
GAMMA = 0.9


def one_step(policy, env):
    """A step with action 0, reward 2 and an episode that goes on."""
    batch = play(env, policy, 1)
    batch["action"] = torch.zeros_like(batch["action"])
    batch["next", "reward"] = torch.full_like(batch["next", "reward"], 2)
    return batch


def three_actions():
    return ts.with_mask(Bandit(spaces.Discrete(3), length=9))


def target_of(policy, batch, **options):
    """The target of a one-step batch whose action is worth 0."""
    loss = ts.make_loss("dqn", policy, gamma=GAMMA, loss_function="l1", **options)
    return loss(batch)["loss"].item()


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("agents", [None, 3])
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("truncates", [False, True])
def test_loss_matches_a_float64_reference(double, agents, one_hot, truncates):
    env, net = Market(agents, one_hot=one_hot, truncates=truncates), nn.Linear(2, 8)
    policy = ts.MaskedQPolicy(env, net, epsilon=0.5)
    loss = ts.make_loss("dqn", policy, gamma=GAMMA, double_dqn=double)
    target_net = copy.deepcopy(net)
    net.reset_parameters()
    batch = play(env, policy)
    now, then = (td["agents"] if agents else td for td in (batch, batch["next"]))
    future = linear(target_net, then["observation"])
    judge = linear(net, then["observation"]) if double else future
    future = taken(future, np.where(then["action_mask"], judge, -np.inf).argmax(-1))
    goes_on = 1 - exact(batch["next", "terminated"] if agents else then["terminated"][..., 0])
    action = now["action"].long().argmax(-1) if one_hot else now["action"]
    error = taken(linear(net, now["observation"]), action) - exact(then["reward"][..., 0])
    error -= GAMMA * goes_on * future
    assert loss(batch)["loss"].item() == pytest.approx((error**2).mean(), rel=1e-5)
    priority = (error**2).reshape(*batch.shape, -1).mean(-1, keepdims=True)
    np.testing.assert_allclose(batch["td_error"], priority, atol=1e-5)


@pytest.mark.parametrize("n_steps", [1, 2])
def test_without_a_mask_the_loss_is_torchrls(n_steps):
    env, net = Market(masked=False), nn.Linear(2, 8)
    batch = play(env)
    batch = MultiStep(GAMMA, n_steps)(batch) if n_steps > 1 else batch
    stock = DQNLoss(QValueActor(net, action_space="categorical"), action_space="categorical")
    ours = ts.make_loss("dqn", ts.MaskedQPolicy(env, net))
    for loss in (stock, ours):
        loss.make_value_estimator(gamma=GAMMA)
    torch.testing.assert_close(gradients(ours, batch), gradients(stock, batch))


@pytest.mark.parametrize("double", [False, True])
def test_a_hook_reaches_the_target(double):
    env = three_actions()
    policy = ts.MaskedQPolicy(env, Constant([0, 100, 1]), mask_hook=lambda td: [True, False, True])
    batch = one_step(policy, env)
    assert target_of(policy, batch, double_dqn=double) == pytest.approx(2 + GAMMA * 1)
    assert batch["next", "action_mask"].all()


def test_the_mask_that_the_online_net_writes_reaches_the_target():
    class Gated(Constant):
        def __init__(self):
            super().__init__([0, 100, 1])
            self.gate = nn.Parameter(torch.ones(3))

        def forward(self, observation):
            values = super().forward(observation)
            return values, (self.gate > 0).expand(values.shape)

    env, net = three_actions(), Gated()
    module = TensorDictModule(net, ["observation"], ["action_value", "action_mask"])
    policy = ts.MaskedQPolicy(env, module)
    loss = ts.make_loss("dqn", policy, gamma=GAMMA, loss_function="l1")
    net.gate.data[1] = -1
    assert loss(one_step(policy, env))["loss"].item() == pytest.approx(2 + GAMMA * 1)


@pytest.mark.parametrize(
    ("flag", "mask", "future"),
    [("terminated", [0, 0, 0], 0), ("truncated", [0, 0, 0], 100), ("truncated", [1, 0, 1], 1)],
)
def test_a_finished_step_obeys_its_mask_or_opens_an_empty_one(flag, mask, future):
    env = three_actions()
    policy = ts.MaskedQPolicy(env, Constant([0, 100, 1]))
    batch = one_step(policy, env)
    batch["next", "action_mask"] = torch.tensor([mask]).bool()
    batch["next", flag] = batch["next", "done"] = torch.tensor([[True]])
    assert target_of(policy, batch) == pytest.approx(2 + GAMMA * future)


def test_an_empty_mask_in_a_running_episode_raises():
    env = three_actions()
    policy = ts.MaskedQPolicy(env)
    batch = one_step(policy, env)
    batch["next", "action_mask"] = torch.zeros(1, 3, dtype=torch.bool)
    with pytest.raises(ts.NoLegalActionError):
        target_of(policy, batch)


@pytest.mark.parametrize("double", [False, True])
def test_tied_one_hot_values_are_not_summed(double):
    env = Market(one_hot=True)
    policy = ts.MaskedQPolicy(env, Constant([5] * 8))
    batch = play(env, policy, 1)
    batch["next", "reward"] = torch.zeros_like(batch["next", "reward"])
    assert target_of(policy, batch, double_dqn=double) == pytest.approx(5 - GAMMA * 5)


@given(st.floats(width=32), st.sampled_from(["dqn", "vdn", "qmix"]), st.booleans())
def test_the_value_of_a_forbidden_action_changes_nothing(value, name, double):
    env, net = Market(2, envs=2), Constant(list(range(8)))
    policy = ts.MaskedQPolicy(env, net, mask_hook=lambda td: torch.arange(8) != 6)
    batch, results = play(env, policy, 3), []
    for fill in (0.0, value):
        net.values.data[6] = fill
        torch.manual_seed(0)
        results.append(gradients(ts.make_loss(name, policy, double_dqn=double), batch))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("hook", "future"),
    [
        (lambda td: [[1, 1, 1], [1, 0, 1]], 4 + 2),
        (ts.Joint(lambda td: [[1, 1, 1], [1, 0, 1], [1, 1, 1]]), 3 + 9),
        (ts.Dependent(lambda td, c: torch.arange(3) != (c[0][..., None] if c else -1)), 4 + 2),
    ],
)
def test_several_branches_bootstrap_from_the_greedy_allowed_combination(hook, future):
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3]), length=9))
    policy = ts.MaskedQPolicy(env, Constant([0, 4, 3, 0, 9, 2]), mask_hook=hook)
    batch = one_step(policy, env)
    batch["action_mask"] = torch.ones_like(batch["action_mask"])
    assert target_of(policy, batch) == pytest.approx(2 + GAMMA * future)


@pytest.mark.parametrize("name", ["dqn", "vdn", "qmix", "sac"])
def test_a_stored_action_that_its_mask_forbids_raises(name):
    env = Market(2)
    policy = (ts.MaskedPolicy if name == "sac" else ts.MaskedQPolicy)(env)
    batch = play(env, policy)
    batch["agents", "action_mask"][3, 4, 1, batch["agents", "action"][3, 4, 1]] = False
    with pytest.raises(ts.IllegalActionError, match=r"\[3, 4, 1\] is forbidden by its stored mask"):
        ts.make_loss(name, policy)(batch)


def test_priority_weights_weigh_the_mean():
    env = Market(2)
    policy = ts.MaskedQPolicy(env)
    batch, loss = play(env, policy).reshape(-1), ts.make_loss("dqn", policy)
    plain = loss(batch[:5])["loss"]
    batch["priority_weight"] = (torch.arange(len(batch)) < 5) * 0.5
    torch.testing.assert_close(loss(batch)["loss"], plain)


@pytest.mark.parametrize("name", ["dqn", "vdn", "qmix", "sac"])
@pytest.mark.parametrize("hard", [False, True])
def test_torchrls_updaters_move_the_targets(name, hard):
    env = Market(2)
    policy = (ts.MaskedPolicy if name == "sac" else ts.MaskedQPolicy)(env)
    loss = ts.make_loss(name, policy)
    updater = (
        HardUpdate(loss, value_network_update_interval=1) if hard else SoftUpdate(loss, tau=0.25)
    )
    assert set(policy.parameters()) <= set(loss.parameters())
    names = [name for name, _ in loss.named_children() if name.startswith("target_")]
    before = {name: getattr(loss, name).data.clone() for name in names}
    for weight in loss.parameters():
        weight.data += weight.requires_grad
    updater.step()
    updater.step() if hard else None
    assert len(names) == (2 if name == "qmix" else 1)
    for name in names:
        for key, old in before[name].items(True, True):
            moved = getattr(loss, name)[key] - old
            torch.testing.assert_close(moved, torch.full_like(old, 1 if hard else 0.25))


@pytest.mark.parametrize("name", ["dqn", "qmix", "sac"])
def test_a_loss_survives_copying_pickling_and_a_checkpoint(name):
    env = ts.with_mask(Market(2))

    def build():
        return ts.make_loss(name, (ts.MaskedPolicy if name == "sac" else ts.MaskedQPolicy)(env))

    loss, restored, batch = build(), build(), play(env)
    restored.load_state_dict(loss.state_dict())
    for twin in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)), restored):
        torch.testing.assert_close(gradients(twin, batch), gradients(loss, batch))


def test_a_lazy_net_gets_a_target_of_its_own():
    env, net = ts.with_mask(Market()), nn.LazyLinear(8)
    loss, batch = ts.make_loss("dqn", ts.MaskedQPolicy(env, net)), play(env)
    eager = ts.make_loss("dqn", ts.MaskedQPolicy(env, net))
    torch.testing.assert_close(gradients(loss, batch), gradients(eager, batch))


def recurrent_policy():
    gru = GRUModule(2, 5, in_key="observation", out_key="memory")
    head = nn.Linear(5, 8)
    net = TensorDictSequential(gru, TensorDictModule(head, ["memory"], ["action_value"]))
    env = TransformedEnv(Market(envs=4, truncates=True), InitTracker())
    env = ts.with_mask(env.append_transform(gru.make_tensordict_primer()))
    return env, ts.MaskedQPolicy(env, net), gru.gru, head


@pytest.mark.parametrize("layout", ["rollout", "flat", "shuffled"])
def test_a_recurrent_net_gives_the_same_loss_in_any_layout(layout):
    env, policy, gru, head = recurrent_policy()
    batch = play(env, policy, 8)
    flat = batch.reshape(-1)
    state = flat["next", "recurrent_state"].transpose(0, 1).contiguous()
    memory = gru(flat["next", "observation"][:, None], state)[0][:, 0]
    future = best_allowed(linear(head, memory), flat["next", "action_mask"])
    error = exact(flat["chosen_action_value"] - flat["next", "reward"])[:, 0] - GAMMA * future
    batch = {"rollout": batch, "flat": flat, "shuffled": flat[torch.randperm(32)]}[layout]
    loss = ts.make_loss("dqn", policy, gamma=GAMMA)
    assert loss(batch)["loss"].item() == pytest.approx((error**2).mean(), rel=1e-4)


def test_gradients_flow_back_through_an_episode_and_no_further():
    env, policy, _, _ = recurrent_policy()
    batch = play(env, policy, 6)
    batch["priority_weight"] = (torch.arange(6) == 5).expand(4, 6).float()
    observation = batch["observation"].requires_grad_()
    (gradient,) = torch.autograd.grad(ts.make_loss("dqn", policy)(batch)["loss"], observation)
    assert (gradient != 0).any(-1).any(0).tolist() == [False] * 3 + [True] * 3


def test_taxi_trains_from_a_replay_buffer():
    env = ts.with_mask(gym.make("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"))
    policy = ts.MaskedQPolicy(env)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), batch_size=8)
    buffer.extend(play(env, policy, 20))
    result = gradients(ts.make_loss("dqn", policy), buffer.sample())
    assert result.isfinite().all()
    assert result[1:].any()


@pytest.mark.parametrize("name", ["dqn", "qmix"])
def test_without_a_target_net_the_online_one_stands_in_and_gets_no_gradient(name):
    env = Market(2)
    policy = ts.MaskedQPolicy(env, nn.Linear(2, 8))
    batch, results = play(env, policy), []
    for delay_value in (True, False):
        torch.manual_seed(0)
        results.append(gradients(ts.make_loss(name, policy, delay_value=delay_value), batch))
    torch.testing.assert_close(*results)
