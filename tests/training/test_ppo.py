import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.modules import MLP

import torchspecs as ts
from tests.toys import Bandit
from tests.training.tasks import QUICK
from torchspecs.algorithms.returns.scale import ReturnTracker
from torchspecs.policy.critic import ReturnScale
from torchspecs.spec.groups import groups_of
from torchspecs.spec.tensordicts import as_batch


@pytest.fixture
def checkpoint(tmp_path):
    """Trains where an action pays `pay` times its number, and returns the checkpoint."""

    def run(pay=1.0, **options):
        ts.register("test/ppo", lambda: Bandit(spaces.Discrete(3), lambda a: pay * a, length=3))
        options = {**QUICK, "epochs": 2, "overwrite": "resume" not in options, **options}
        ts.train("test/ppo", out=tmp_path, **options)
        return torch.load(tmp_path / "checkpoint.pt")

    return run


def test_every_option_changes_what_is_learned(checkpoint):
    changes = {"lr": 0.01, "gamma": 0.5, "lmbda": 0.5, "entropy": 1, "clip": 1e-5}
    base = checkpoint()["policy"]
    for name, value in {**changes, "epochs": 3, "minibatch": 16}.items():
        changed = checkpoint(**{name: value})["policy"]
        assert any(not torch.equal(base[key], changed[key]) for key in base), name


@pytest.mark.parametrize(("anneal", "last"), [(True, 0.25), (False, 1)])
def test_the_learning_rate_falls_linearly_unless_told_not_to(checkpoint, anneal, last):
    optimiser = checkpoint(frames=256, lr=0.01, anneal=anneal)["learner"]["optimizer"]
    assert optimiser["param_groups"][0]["lr"] == pytest.approx(0.01 * last)


def test_the_unit_of_the_rewards_does_not_matter(checkpoint):
    torch.testing.assert_close(checkpoint(1024.0)["policy"], checkpoint(1.0)["policy"])


def test_rewards_are_divided_by_the_deviation_of_their_discounted_sums():
    reward, done = torch.randn(3, 20, dtype=torch.float64), torch.rand(3, 20) < 0.3
    sums = np.zeros((3, 20))
    for env, t in itertools.product(range(3), range(20)):
        sums[env, t] = reward[env, t] + (
            0.9 * sums[env, t - 1] if t and not done[env, t - 1] else 0
        )
    group = groups_of(ts.with_mask(Bandit(spaces.Discrete(2))))[""]
    batch = TensorDict({"next": {"reward": reward[..., None], "done": done[..., None]}}, [3, 20])
    returns = ReturnTracker(group, ReturnScale(), 0.9)
    for half in batch.chunk(2, 1):
        returns.update(as_batch(half))
    torch.testing.assert_close(returns.scaled(as_batch(batch["next"]))[..., 0], reward / sums.std())


def test_the_critic_and_the_reward_scale_survive_a_resume_and_go_on_learning(checkpoint):
    (before,) = checkpoint()["critics"]
    unchanged, later = checkpoint(resume=True), checkpoint(resume=True, frames=192)
    assert {"scale.moments", "net.module.head.0.weight"} <= before.keys()
    for key, value in before.items():
        assert torch.equal(unchanged["critics"][0][key], value)
        assert not torch.equal(later["critics"][0][key], value)


def test_a_reward_that_is_not_finite_stops_training(checkpoint):
    with pytest.raises(ts.SetupError, match="gradient is not finite"):
        checkpoint(math.nan)


@pytest.mark.parametrize(("central", "inputs"), [(False, 18), (True, 2 * 18)])
def test_a_central_critic_reads_every_agent(tmp_path, central, inputs):
    world = {"n_agents": 2, "max_steps": 2}
    ts.train("vmas/navigation", central_critic=central, env_kwargs=world, out=tmp_path, **QUICK)
    critics = torch.load(tmp_path / "checkpoint.pt")["critics"]
    assert critics[0]["net.module.head.0.weight"].shape[1] == inputs


def trained(tmp_path, net):
    options = {"frames": 32, "steps": 16, "eval_episodes": 1, "out": tmp_path}
    return ts.train(Bandit(spaces.Discrete(3), float), net=net, **options)


def test_a_net_with_lazy_layers_trains(tmp_path):
    assert trained(tmp_path, MLP(out_features=3, num_cells=[4])).frames == 32


@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.GELU])
@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu", cache_enabled=False)],
)
def test_a_net_is_trained_whatever_the_callers_mode(tmp_path, mode, activation):
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), activation())
    before = net[0].weight.clone()
    with mode():
        grad_enabled = torch.is_grad_enabled()
        trained(tmp_path, net)
        assert torch.is_grad_enabled() == grad_enabled
    assert not net[0].weight.equal(before)
