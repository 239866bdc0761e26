import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import GRUModule

import torchspecs as ts
from tests.envs.smac_toys import Lite
from tests.toys import Bandit
from tests.training.tasks import QUICK
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.policies.base import actor_of

LEARN = {"num_envs": 16, "steps": 8, "frames": 2560, "lr": 1e-2, "eval_episodes": 16}


def values(policy, td):
    actor = actor_of(policy)
    return actor.critic(actor, as_batch(td)).detach()


def noisy_pay():
    env = Bandit(spaces.Discrete(2), lambda _: env.np_random.normal(300, 100))
    return env


@pytest.mark.parametrize("own", [None, lambda: nn.Sequential(nn.Linear(2, 1), nn.Flatten(0))])
def test_a_critic_learns_the_return_in_the_envs_units_and_loads_again(tmp_path, own):
    options = {**LEARN, "lr": 0.1 if own else 0.01}
    result = ts.train(noisy_pay, critic=own and own(), out=tmp_path, **options)
    states = ts.with_mask(noisy_pay()).rollout(20, break_when_any_done=False)
    assert values(result.policy, states).mean() == pytest.approx(300, rel=0.1)
    loaded = ts.load(tmp_path, critic=own and own())
    assert values(loaded, states).equal(values(result.policy, states))


def test_a_run_with_its_own_critic_loads_without_it_and_does_not_resume(tmp_path):
    ts.train(noisy_pay, critic=nn.Linear(2, 1), out=tmp_path, **QUICK)
    assert actor_of(ts.load(tmp_path)).critic is None
    with pytest.raises(ts.RunError, match="`critic=`"):
        ts.train(noisy_pay, out=tmp_path, resume=True)


def test_a_critic_may_share_layers_with_the_net(tmp_path):
    trunk = nn.Linear(2, 4)
    net, critic = (nn.Sequential(trunk, nn.Tanh(), nn.Linear(4, n)) for n in (2, 1))
    ts.train(noisy_pay, net=net, critic=critic, out=tmp_path, **QUICK)
    optimiser = torch.load(tmp_path / "checkpoint.pt")["learner"]["optimizer"]
    assert [int(state["step"]) for state in optimiser["state"].values()] == [2] * 6


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"critic": nn.Linear(2, 3)}, r"the critic gave shape \[64, 3\]"),
        (
            {"critic": GRUModule(2, 1, in_key="observation", out_key="state_value")},
            "recurrent state",
        ),
        ({"critic": len}, "critic is a builtin_function_or_method"),
        ({"critic": nn.Linear(2, 1), "central_critic": True}, "TensorDictModule"),
    ],
)
def test_a_critic_that_does_not_fit_is_named(tmp_path, options, cause):
    with pytest.raises(ts.SetupError, match=cause):
        ts.train(noisy_pay, out=tmp_path, **options, **QUICK)


class Hidden(Lite):
    """One step, which pays what only the global state shows."""

    def play(self, actions):
        return float(self.far), True


def own_central():
    return TensorDictModule(nn.Linear(2, 1), ["state"], ["state_value"])


@pytest.mark.parametrize(
    ("options", "reads_it"),
    [
        ({"central_critic": True}, True),
        ({"central_critic": "agents"}, False),
        ({"critic": own_central(), "lr": 0.2}, True),
    ],
)
def test_a_central_critic_reads_the_global_state(tmp_path, options, reads_it):
    policy = ts.train(Hidden, out=tmp_path, **{**LEARN, **options}).policy
    states = ts.with_mask(Hidden()).rollout(30, break_when_any_done=False)
    error = values(policy, states) - states["next", "agents", "reward"][..., 0]
    assert (error.abs().mean() < 0.2) == reads_it


class Roles(Lite):
    """Units that see the same, of which only the first is to stay idle."""

    def available(self, unit):
        return [0, 1, 1, 0, 0]

    def play(self, actions):
        return float(sum(a == b for a, b in zip(actions, [1, 2, 2], strict=True))), True


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_separate_weights_learn_roles_load_and_export(tmp_path, recurrent):
    options = {**LEARN, "frames": 768, "hidden": 8, "recurrent": recurrent}
    assert ts.train(Roles, share_params=False, out=tmp_path, **options).mean_return == 3
    policy = ts.load(tmp_path)
    ts.export_onnx(policy, tmp_path / "model.onnx", agent_axis=True)
    with pytest.raises(ts.TorchSpecsError, match="agent_axis=True"):
        ts.export_onnx(policy, tmp_path / "model.onnx")


def test_shared_weights_cannot_learn_roles(tmp_path):
    assert ts.train(Roles, out=tmp_path, **{**LEARN, "frames": 768}).mean_return == 2
