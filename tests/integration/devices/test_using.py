"""What a user does with a policy that is on a device, or was trained on one."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torchrl.collectors import Collector

import torchspecs as ts
from tests.networks.shaped_envs import Noise, box
from tests.toys import Ring, ring_mask

SEEN, MASK = np.array([1.0], np.float32), ring_mask(1)


def devices_of(policy):
    return {weight.device for weight in policy.parameters()}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_a_run_loads_on_the_cpu_and_its_critic_moves_with_the_policy(algorithm, train, device):
    result = train(Ring, algorithm=algorithm)
    expected = result.policy.act(SEEN, MASK), pytest.approx(result.policy.value(SEEN, MASK), 1e-4)
    loaded = ts.load(result.out)
    assert devices_of(loaded) == {torch.device("cpu")}
    assert (loaded.act(SEEN, MASK), loaded.value(SEEN, MASK)) == expected
    assert devices_of(loaded.to(device)) == {device}
    assert (loaded.act(SEEN, MASK), loaded.value(SEEN, MASK)) == expected
    assert result.policy.cpu().value(SEEN, MASK) == expected[1]


def test_a_run_loads_onto_the_device_of_the_env_that_is_given(train, device):
    env = ts.make("gym/CartPole-v1", device=device)
    policy = ts.load(train("gym/CartPole-v1", device="cpu").out, env=env)
    assert env.rollout(2, policy)["action"].device == device


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_run_resumes_on_either_device(algorithm, train, device):
    train(Ring, algorithm=algorithm, frames=16)
    for frames, place in [(32, torch.device("cpu")), (48, device), (64, device)]:
        result = train(Ring, algorithm=algorithm, resume=True, frames=frames, device=place)
        assert (result.frames, devices_of(result.policy)) == (frames, {place})


def test_a_run_starts_from_a_policy_or_a_net_that_is_on_the_device(train, device, tmp_path):
    net, critic = nn.Linear(1, 4).to(device), nn.Linear(1, 1).to(device)
    first = train(Ring, net=net, critic=critic).policy
    second = train(Ring, init=first, lr=1e-9, out=tmp_path / "second").policy
    for old, new in zip(first.parameters(), second.parameters(), strict=True):
        torch.testing.assert_close(old.cpu(), new.cpu())


def test_an_evaluation_is_the_same_wherever_the_policy_and_the_env_are(train, device):
    task = "gym/CartPole-v1"
    result = train(task)
    returns = {
        ts.evaluate(policy, env, episodes=2, seed=0).mean_return
        for policy in (result.policy, ts.load(result.out))
        for env in (task, ts.make(task, num_envs=2, device=device))
    }
    assert len(returns) == 1


def test_a_policy_saved_whole_opens_on_the_cpu(train):
    policy = train(Ring).policy
    file = io.BytesIO()
    torch.save(policy, file)
    file.seek(0)
    opened = torch.load(file, map_location="cpu", weights_only=False)
    assert opened.value(SEEN, MASK) == pytest.approx(policy.value(SEEN, MASK), 1e-4)


def test_a_memory_acts_as_on_the_cpu(train):
    result = train(partial(Noise, box(2), 9), recurrent="gru")
    observations = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)

    def played(policy):
        memory = policy.memory()
        return [policy.act(seen, [1] * 9, memory=memory) for seen in observations]

    assert played(result.policy) == played(ts.load(result.out))


def test_a_policy_exports_and_stays_on_the_device(train, device, tmp_path):
    result = train(Ring)
    path = ts.export_onnx(result.policy, tmp_path / "model.onnx")
    ts.verify_onnx(result.policy, path)
    ts.verify_onnx(ts.load(result.out), path)
    assert devices_of(result.policy) == {device}


@pytest.mark.parametrize("opponent", ["pool", "random"])
def test_a_game_trains_and_is_played_against_a_policy_on_the_cpu(opponent, train):
    task = "pettingzoo/tictactoe"
    result = train(task, opponent=opponent, network="mlp")
    assert ts.evaluate(result.policy, task, episodes=2, opponent=result.out).episodes == 2


def test_workers_need_no_device(train, device):
    # Their process has no stand-in, so a tensor on it would not even unpickle.
    result = train("pettingzoo/tictactoe", opponent="pool", network="mlp", workers=1)
    assert (result.frames, devices_of(result.policy)) == (32, {device})


@pytest.mark.filterwarnings("ignore:The env passed to Collector")
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize(
    ("task", "recurrent"),
    [("gym/Taxi-v4", None), ("pettingzoo/tictactoe", None), ("gym/CartPole-v1", "gru")],
)
def test_ones_own_loop_gives_gradients(task, recurrent, algorithm, device):
    env = ts.make(task, num_envs=2, device=device, seed=0)
    kind = ts.MaskedPolicy if algorithm == "ppo" else ts.MaskedQPolicy
    policy = kind(env, recurrent=recurrent)
    loss = ts.make_loss(algorithm, policy)
    (batch,) = Collector(env, policy, frames_per_batch=16, total_frames=16)
    if algorithm == "ppo":
        with torch.no_grad():
            loss.value_estimator(batch)
    sum(value for name, value in loss(batch).items() if name.startswith("loss")).backward()
    gradients = torch.cat([weight.grad.flatten() for weight in policy.parameters()])
    assert gradients.device == device
    assert gradients.isfinite().all()
    assert gradients.any()
