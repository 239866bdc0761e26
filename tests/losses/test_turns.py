import numpy as np
import pytest
import torch
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

import torchspecs as ts
from tests.losses.games import Constant, Table, best_allowed, exact, gradients, linear, play, taken

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
GAMMA = 0.9


def errors_by_hand(net, run):
    """The TD error of each move in one run of steps whose outcome the run holds."""
    now, then = run["agents"], run["next", "agents"]
    values = taken(linear(net, now["observation"]), now["action"])
    future = best_allowed(linear(net, then["observation"]), then["action_mask"])
    for start, agent in now["active"].nonzero().tolist():
        paid = 0.0
        for t in range(start, len(run)):
            paid += exact(then["reward"])[t, agent, 0]
            if run["next", "terminated"][t]:
                yield values[start, agent] - paid
            elif then["active"][t, agent]:
                yield values[start, agent] - paid - GAMMA * future[t, agent]
            elif not run["next", "done"][t]:
                continue
            break


@pytest.mark.parametrize("agents", [2, 3])
@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_a_target_looks_to_the_movers_next_turn(agents, truncates, flat):
    env, net = Table(agents, truncates=truncates), nn.Linear(2, 8)
    policy = ts.MaskedQPolicy(env, net)
    batch = play(env, policy, 19)
    expected = np.mean([error**2 for run in batch for error in errors_by_hand(net, run)])
    loss = ts.make_loss("dqn", policy, gamma=GAMMA)
    result = loss(batch.reshape(-1) if flat else batch)["loss"]
    assert result.item() == pytest.approx(expected, rel=1e-5)


def test_the_buffer_that_the_error_recommends_gives_right_targets():
    env, net = Table(length=30), nn.Linear(2, 8)
    policy = ts.MaskedQPolicy(env, net)
    sampler = SliceSampler(slice_len=16, traj_key=("collector", "traj_ids"), strict_length=False)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(999), sampler=sampler, batch_size=64)
    for batch in Collector(env, policy, frames_per_batch=120, total_frames=240):
        buffer.extend(batch.reshape(-1))
    sample = buffer.sample()
    errors = [error for run in sample.reshape(4, 16) for error in errors_by_hand(net, run)]
    result = ts.make_loss("dqn", policy, gamma=GAMMA)(sample)["loss"]
    assert result.item() == pytest.approx(np.square(errors).mean(), rel=1e-5)


@pytest.mark.parametrize("name", ["dqn", "sac"])
@pytest.mark.parametrize("layout", ["shuffled", "time first", "single steps"])
def test_steps_out_of_order_are_refused_with_the_remedy(name, layout):
    env = Table()
    policy = (ts.MaskedPolicy if name == "sac" else ts.MaskedQPolicy)(env)
    batch = play(env, policy, 14)
    batch = {
        "shuffled": batch.reshape(-1)[torch.randperm(56)],
        "time first": batch.permute(1, 0),
        "single steps": batch.reshape(-1, 1),
    }[layout]
    with pytest.raises(ts.SetupError, match="SliceSampler"):
        ts.make_loss(name, policy)(batch)


@pytest.mark.parametrize("name", ["dqn", "vdn", "qmix", "sac"])
def test_a_waiting_agent_adds_nothing(name):
    env = Table()
    policy = (ts.MaskedPolicy if name == "sac" else ts.MaskedQPolicy)(env)
    batch, loss = play(env, policy, 14), ts.make_loss(name, policy)
    before = gradients(loss, batch)
    for td in (batch["agents"], batch["next", "agents"]):
        td["observation"][~td["active"]] = 50
        td["action_mask"][~td["active"]] = False
    torch.testing.assert_close(gradients(loss, batch), before)


def test_the_losing_move_of_tictactoe_is_charged_for_the_loss():
    env = ts.make("pettingzoo/tictactoe", seed=0)
    values = Constant([0] * 9)
    values.forward = lambda board: values.values.expand(*board.shape[:-3], -1)
    policy = ts.MaskedQPolicy(env, values, epsilon=0)
    with torch.no_grad():
        game = env.rollout(9, policy)
    ts.make_loss("dqn", policy)(game)["loss"].backward()
    # Cells are taken in order, and the seventh completes a diagonal.
    assert values.values.grad.sign().tolist() == [0, 0, 0, 0, 0, 1, -1, 0, 0]
