"""Acting follows every change to a net, though kernels hold views of its weights."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn

import torchspecs as ts
from tests.toys import Ring
from torchspecs.envs.collect import collect
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import act_of


@pytest.fixture
def env():
    return ts.with_mask(Ring())


def assert_follows_its_net(policy, env):
    state = env.reset().set("observation", torch.ones(1))
    with torch.no_grad():
        called = policy(state.clone())
        collected = as_tensordict(act_of(policy)(as_batch(state)))
    for td in (called, collected):
        expected = policy.get_dist(td).log_prob(td["action"]).detach()
        torch.testing.assert_close(td["action_log_prob"], expected)


def other():
    return torch.tensor([[3.0], [-3], [0], [0]])


CHANGES = {
    "in place": lambda net: net[0].weight.data.copy_(other()),
    "new data": lambda net: setattr(net[0].weight, "data", other()),
    "new parameter": lambda net: setattr(net[0], "weight", nn.Parameter(other())),
    "new layer": lambda net: net.insert(1, nn.Hardtanh(5, 6)),
    "hook": lambda net: net[0].register_forward_hook(lambda module, x, y: y + other()[:, 0]),
    "new forward": lambda net: setattr(net, "forward", lambda x: x * other()[:, 0]),
    "shared memory": lambda net: net.share_memory()[0].weight.data.copy_(other()),
    "float64": lambda net: net.double()[0].weight.data.copy_(other()),
    "swapped": lambda net: TensorDict(weight=other()).to_module(net[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_a_change_to_the_net(env, change):
    policy = ts.MaskedPolicy(env, net := nn.Sequential(nn.Linear(1, 4)))
    assert_follows_its_net(policy, env)
    CHANGES[change](net)
    assert_follows_its_net(policy, env)


@pytest.mark.parametrize(
    ("layer", "setting"),
    [(nn.LeakyReLU, "negative_slope"), (nn.ELU, "alpha"), (partial(nn.LayerNorm, 4), "eps")],
)
def test_it_follows_a_change_to_a_layers_setting(env, layer, setting):
    policy = ts.MaskedPolicy(env, net := nn.Sequential(nn.Linear(1, 4), layer()))
    net[0].weight.data.copy_(other())
    assert_follows_its_net(policy, env)
    setattr(net[1], setting, 0.5)
    assert_follows_its_net(policy, env)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_used_policy_acts_on_its_own_weights(env, copied):
    policy = ts.MaskedPolicy(env, nn.Sequential(nn.Linear(1, 4)))
    assert_follows_its_net(policy, env)
    twin = copied(policy)
    next(twin.parameters()).data.copy_(other())
    assert_follows_its_net(twin, env)


def test_a_used_policys_weights_are_freed_with_it(env):
    policy = ts.MaskedPolicy(env)
    assert_follows_its_net(policy, env)
    weight = weakref.ref(next(policy.parameters()))
    del policy
    gc.collect()
    assert weight() is None


def test_a_net_with_lazy_or_sparse_weights_acts(env):
    net = nn.Sequential(nn.LazyLinear(4))
    net.table = nn.Parameter(torch.eye(2).to_sparse())
    policy = ts.MaskedPolicy(env, net)
    for _ in range(2):
        assert_follows_its_net(policy, env)


@pytest.mark.filterwarnings("error")
def test_an_infinite_observation_gets_our_error_and_no_warning_of_numpys(env):
    policy = ts.MaskedPolicy(env, net := nn.Sequential(nn.Linear(1, 4)))
    net[0].weight.data.zero_()
    with torch.no_grad(), pytest.raises(ts.SetupError, match="Look for NaN in the observations"):
        policy(env.reset().set("observation", torch.tensor([torch.inf])))


def test_collecting_obeys_a_forward_hook_on_the_policy():
    def forbid_the_first(policy, arguments):
        arguments[0]["action_mask"] = torch.tensor([False, True, True, True])

    env = ts.with_mask(Ring(None))
    policy = ts.MaskedPolicy(env)
    assert (collect(env_of(env), act_of(policy), 40)[0]["action"] == 0).any()
    policy.register_forward_pre_hook(forbid_the_first)
    assert (collect(env_of(env), act_of(policy), 40)[0]["action"] != 0).all()


def test_collected_values_are_each_steps_own(env):
    policy = ts.MaskedQPolicy(env)
    batch = as_tensordict(collect(env_of(env), act_of(policy), 6)[0])
    torch.testing.assert_close(batch["action_value"], policy(batch.clone())["action_value"])


def test_a_step_without_gradients_runs_no_module_and_obeys_the_seed(env, monkeypatch):
    policy = ts.MaskedPolicy(env, nn.Sequential(nn.Linear(1, 4), nn.SiLU()))
    states = env.reset().expand(64)
    torch.manual_seed(1)
    expected = policy(states.clone())
    with torch.no_grad():
        policy(states.clone())
        monkeypatch.delattr(nn.SiLU, "forward")
        torch.manual_seed(1)
        found = policy(states.clone())
    torch.testing.assert_close(found.to_dict(), expected.to_dict())
