import inspect

import numpy as np
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import InitTracker, ParallelEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import set_recurrent_mode

import torchspecs as ts
from tests.losses.games import Market, Table, exact, play, total
from tests.training.tasks import Recall
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.envs.collect import collect
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import act_of, actor_of

ENVS = {
    "one env": lambda: ts.with_mask(Recall()),
    "envs that end apart": lambda: ts.make("gym/CartPole-v1", num_envs=3, seed=0),
    "a TorchRL env": lambda: TransformedEnv(Market(envs=2), InitTracker()),
    "cut short from outside": lambda: TransformedEnv(ts.with_mask(Recall()), StepCounter(2)),
    "a batch of envs": lambda: SerialEnv(2, lambda: ts.with_mask(Recall())),
    "a group": lambda: ts.with_mask(Market(3, envs=2)),
    "turns": lambda: ts.with_mask(Table(3, envs=2)),
}


def collected(env, policy, steps):
    frames = steps // 2 * env.batch_size.numel()
    known = inspect.signature(Collector.__init__).parameters
    no_transforms = {name: False for name in known if name == "auto_register_policy_transforms"}
    collector = Collector(env, policy, frames_per_batch=frames, **no_transforms)
    batches = iter(collector)
    return torch.cat([next(batches).clone() for _ in range(2)], -1)


def as_in_training(env, policy, steps):
    return as_tensordict(collect(env_of(env), act_of(policy), steps)[0])


def copying_each_step(env, policy, steps):
    td, taken = env.reset(), []
    with torch.no_grad():
        for _ in range(steps):
            taken.append(env.step(policy(td)))
            td = env.maybe_reset(env.step_mdp(taken[-1]).clone())
    return torch.stack(taken, -1)


@pytest.mark.parametrize("run", [play, collected, as_in_training, copying_each_step])
@pytest.mark.parametrize("name", ENVS)
def test_the_memory_is_handed_on_and_starts_empty_in_each_episode(name, run):
    env = ENVS[name]()
    policy = ts.MaskedPolicy(env, recurrent="GRU")
    batch = run(ENVS[name](), policy, 40).reshape(-1, 40)
    key = actor_of(policy).group.key("recurrent_state")
    state, written = batch[key], batch["next"][key]
    ended = batch["next", "done"][:, :-1, 0]
    assert ended.any()
    assert not state[:, 0].any()
    assert not state[:, 1:][ended].any()
    assert torch.equal(state[:, 1:][~ended], written[:, :-1][~ended])
    assert written.flatten(2).any(-1).all()


def test_a_step_equals_a_gru_in_float64():
    env = ts.with_mask(Market(3, envs=2))
    policy = ts.MaskedQPolicy(env, recurrent="gru")
    net, step = actor_of(policy).net.net, play(env, policy, 2)[:, 1]
    gru, state = net.cell.gru, exact(step["agents", "recurrent_state"])[..., 0, :]
    inputs = exact(net.body(step["agents", "observation"]))
    x = np.split(inputs @ exact(gru.weight_ih_l0).T + exact(gru.bias_ih_l0), 3, -1)
    h = np.split(state @ exact(gru.weight_hh_l0).T + exact(gru.bias_hh_l0), 3, -1)
    reset, keep = (1 / (1 + np.exp(-x[i] - h[i])) for i in range(2))
    expected = (1 - keep) * np.tanh(x[2] + reset * h[2]) + keep * state
    found = step["next", "agents", "recurrent_state"][..., 0, :]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("name", ["one env", "a group", "turns"])
def test_a_slice_from_mid_episode_gives_the_values_that_were_acted_on(name, cell):
    env = ENVS[name]()
    policy = ts.MaskedQPolicy(env, recurrent=cell)
    actor, batch = actor_of(policy), play(env, policy, 12)[..., 1:]
    stored = batch[actor.group.key("action_value")]
    now = GroupSteps(actor, as_batch(batch), None, in_sequences=True).now
    with set_recurrent_mode(True):
        for td in (now, as_batch(batch), as_batch(batch.exclude("next"))):
            torch.testing.assert_close(actor.net(td, None)[0], stored, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("name", ["dqn", "vdn", "qmix", "sac", "ppo"])
def test_each_loss_trains_the_memory_of_a_group(name):
    env = ts.with_mask(Market(3, envs=2))
    kind = ts.MaskedPolicy if name in ("sac", "ppo") else ts.MaskedQPolicy
    policy = kind(env, recurrent="lstm", mask_hook=lambda td: td["agents", "action_mask"])
    loss, batch = ts.make_loss(name, policy), play(env, policy)
    if name == "ppo":
        loss.value_estimator(batch)
    total(loss(batch)).backward()
    assert actor_of(policy).net.net.cell.lstm.weight_hh_l0.grad.any()


def test_it_is_exported_with_its_state(tmp_path):
    policy = ts.MaskedQPolicy(ts.with_mask(Market(3, envs=2)), recurrent="gru")
    ts.export_onnx(policy, tmp_path / "policy.onnx")
    ts.verify_onnx(policy, tmp_path / "policy.onnx")


@pytest.mark.slow
def test_a_parallel_env_works_once_it_is_wrapped():
    env = ParallelEnv(2, lambda: ts.with_mask(Recall()), mp_start_method="fork")
    with pytest.raises(ts.SetupError, match=r"ts.with_mask\(env\)"):
        ts.MaskedPolicy(env, recurrent="gru")
    env = ts.with_mask(env)
    batch = play(env, ts.MaskedPolicy(env, recurrent="gru"), 5)
    env.close()
    assert batch["recurrent_state"].flatten(2).any(-1).tolist() == [[0, 1, 1, 0, 1]] * 2


@pytest.mark.parametrize("run", [play, collected, copying_each_step])
@pytest.mark.parametrize("agents", [None, 3])
@pytest.mark.parametrize("built_on", [ts.with_mask, lambda env: env], ids=["wrapped", "bare"])
def test_an_env_that_hides_its_resets_is_refused(built_on, agents, run):
    policy = ts.MaskedPolicy(built_on(Market(agents, envs=2)), recurrent="gru")
    with pytest.raises(ts.SetupError, match=r"ts.with_mask\(env\).*InitTracker"):
        run(Market(agents, envs=2), policy, 8)


@pytest.mark.parametrize("wrap", [ts.with_mask, lambda env: TransformedEnv(env, InitTracker())])
def test_a_policy_that_is_built_on_such_an_env_runs_in_one_that_tells(wrap):
    policy = ts.MaskedPolicy(Market(envs=2), recurrent="gru")
    batch = play(wrap(Market(envs=2)), policy, 5)
    assert batch["recurrent_state"].flatten(2).any(-1).tolist() == [[0, 1, 1, 0, 1]] * 2


def test_a_wrong_cell_or_a_net_beside_it_is_refused():
    with pytest.raises(ts.SetupError, match="Did you mean 'lstm'"):
        ts.MaskedPolicy(Market(), recurrent="ltsm")
    with pytest.raises(ts.SetupError, match="Give one"):
        ts.MaskedQPolicy(Market(), torch.nn.Linear(2, 8), recurrent="gru")


def test_a_second_call_on_one_state_does_not_advance_the_memory():
    env = ts.with_mask(Market(envs=2))
    policy = ts.MaskedQPolicy(env, recurrent="gru")
    td = policy(env.step_mdp(env.step(policy(env.reset()))))
    assert torch.equal(td["action_value"], policy(td.clone())["action_value"])
