import contextlib
import functools
import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

import torchspecs as ts
from tests.export.models import Model, masked_bandit, opinionated
from tests.toys import ring_rule
from torchspecs.torchrl.policies.base import actor_of

SIMULATOR = gym.make("FrozenLake-v1")
TABLE = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1]])
SCORER = nn.Linear(2, 4)


def assigned(td):
    x = td["observation"]
    mask = torch.ones(*td.batch_size, 4, dtype=torch.bool)
    mask[x[..., 0] > 0, 0] = False
    mask[..., 1] &= x[..., 1] > 0
    mask[x[..., 0] > 0.5] = torch.tensor([False, True, True, False])
    mask |= torch.tensor([False, False, True, False])
    return mask


def by_length(td):
    x = td["observation"]
    mask = torch.ones(len(x), 4)
    mask[torch.arange(len(x)), (x[:, 0] > 0).long()] = 0
    return mask


def by_list(td):
    mask = torch.ones(*td.batch_size, 4, dtype=torch.bool)
    mask[..., [2, 0]] = td["observation"] > 0
    mask[:, [1]] = False
    return mask


def filled(td):
    x, mask = td["observation"], td["action_mask"].clone()
    mask.masked_fill_(x.repeat(1, 2) > 0.5, False)
    return mask.scatter(-1, x.argmax(-1, keepdim=True), True)


TRACEABLE = {
    "a list": lambda td: [0, 1, 1, 0],
    "an array": lambda td: np.array([False, True, False, True]),
    "a table": lambda td: TABLE[(td["observation"][..., 0] > 0).long()],
    "floats": lambda td: (td["observation"].repeat(1, 2) > -0.5).float(),
    "a remainder": lambda td: ring_rule({"observation": td["observation"][..., :1] * 9}),
    "a where": lambda td: torch.where(td["observation"][..., :1] > 0, *TABLE.bool()),
    "a module in a closure": lambda td: SCORER(td["observation"]) > 0,
    "the env's mask": lambda td: td["action_mask"].flip(-1) | td["action_mask"][..., :1],
    "assignment": assigned,
    "len": by_length,
    "a list of indices": by_list,
    "scalar bools": filled,
    "sums of bools": lambda td: (filled(td).cumsum(-1) == 2) + (by_list(td) == False),  # noqa: E712
    "the example's batch size": lambda td: (
        torch.full((*td.batch_size, 4), 53) > torch.arange(51, 55)
    ),
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_a_hook_of_torch_operations_is_inside_the_graph(tmp_path, name):
    hook = TRACEABLE[name]
    policy = opinionated(ts.MaskedPolicy(masked_bandit(spaces.Discrete(4)), mask_hook=hook))
    model = Model(ts.export_onnx(policy, tmp_path / "m.onnx", logits=True))
    td = (
        actor_of(policy)
        .spec.observation_spec.rand([30])
        .set("action_mask", torch.ones(30, 4).bool())
    )
    expected = torch.as_tensor(hook(td)).bool().expand(30, 4)
    expected = expected | ~expected.any(-1, keepdim=True)
    assert torch.equal(model(**td)["logits"] > -1e30, expected)


def test_a_mask_that_the_net_writes_is_inside_the_graph(tmp_path):
    net = TensorDictSequential(
        TensorDictModule(nn.Linear(2, 2), "observation", "logits"),
        TensorDictModule(lambda x: x == x.amax(-1, keepdim=True), "observation", "action_mask"),
    )
    policy = ts.MaskedPolicy(masked_bandit(spaces.Discrete(2)), net)
    model, x = Model(ts.export_onnx(policy, tmp_path / "m.onnx")), torch.randn(20, 2)
    found = model(observation=x, action_mask=torch.ones(20, 2).bool())
    assert torch.equal(found["discrete_actions"][:, 0], x.argmax(-1))


# None of these ever differs from "all allowed" on a random state, so no comparison could tell.
def rare(td):
    return td["observation"].amax() > 0.9999999 + 1


def branches(td):
    if rare(td):
        return [True, False, False, False]
    return [True] * 4


def swallows_the_error(td):
    with contextlib.suppress(Exception):
        return branches(td)
    return [True] * 4


def through_a_view(td):
    scratch = torch.zeros(2)
    scratch[0:1].add_(rare(td))
    return [scratch.sum().item() < 1] * 4


class Watchful:
    def __init__(self, env):
        self.parts = {"env": env}

    def position(self):
        return getattr(self.parts["env"].unwrapped, "s", 0)

    def __call__(self, td):
        return [True, True, True, self.position() != 9]


def ask(env, td):
    return [env is not None] * 4


RNG = np.random.default_rng(0)
UNTRACEABLE = {
    "if": (branches, r"'branches'.*branches in Python.*test_hooks.py, line \d+: if rare"),
    "a caught error": (swallows_the_error, "branches in Python"),
    "item": (lambda td: [rare(td).item() < 1] * 4, "Python number"),
    "int": (lambda td: TABLE[int(rare(td))], "Python number"),
    "tolist": (lambda td: [not rare(td).tolist()] * 4, "Python number"),
    "a list index": (lambda td: [[1] * 4, [0] * 4][rare(td).long()], "Python number"),
    "a view": (through_a_view, "Python number"),
    "numpy": (lambda td: np.repeat(~rare(td).numpy(), 4), "NumPy array"),
    "asarray": (lambda td: np.repeat(~np.asarray(rare(td)), 4), "NumPy array"),
    "data": (lambda td: ~rare(td).data.expand(4), "out of the trace"),
    "torch.tensor": (lambda td: torch.tensor([~rare(td)] * 4), "torch.stack"),
    "a global simulator": (lambda td: [SIMULATOR.unwrapped.nrow > 0] * 4, "'SIMULATOR'"),
    "a held simulator": (Watchful(SIMULATOR), "'Watchful'.*simulator"),
    "a bound simulator": (Watchful(SIMULATOR).__call__, "simulator"),
    "a partial": (functools.partial(ask, SIMULATOR), "simulator"),
    "torch.rand": (lambda td: torch.rand(4) < 2, "random numbers from torch"),
    "np.random": (lambda td: np.random.rand(4) < 2, "random numbers from NumPy"),
    "random": (lambda td: [random.random() < 2] * 4, "the random module"),
    "a generator": (lambda td: RNG.random(4) < 2, "'RNG', a Generator"),
    "dependent": (ts.Dependent(lambda td, chosen: branches(td)), "branches in Python"),
    "no ONNX form": (lambda td: td["observation"].lgamma().repeat(1, 2) > 0, "aten::lgamma"),
    "a fixed batch": (lambda td: torch.ones(8, 4).bool(), "batch of any size"),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_a_hook_that_cannot_be_traced_is_an_error_and_the_old_file_stays(tmp_path, name, capfd):
    hook, message = UNTRACEABLE[name]
    path = tmp_path / "m.onnx"
    path.write_bytes(b"the model that shipped")
    with pytest.raises(ts.ExportError, match=message):
        ts.export_onnx(ts.MaskedPolicy(masked_bandit(spaces.Discrete(4)), mask_hook=hook), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"the model that shipped"]
    assert capfd.readouterr() == ("", "")


def test_a_net_that_asks_a_simulator_for_its_mask_is_an_error(tmp_path):
    env = masked_bandit(spaces.Discrete(4))
    net = TensorDictSequential(
        TensorDictModule(nn.Linear(2, 4), "observation", "logits"),
        TensorDictModule(lambda x: torch.tensor(ask(env, x)), "observation", "action_mask"),
    )
    with pytest.raises(ts.ExportError, match="the net cannot be traced: it refers to 'env'"):
        ts.export_onnx(ts.MaskedPolicy(env, net), tmp_path / "m.onnx")


def test_a_hook_that_counts_its_calls_fails_verification(tmp_path):
    calls = itertools.count()
    hook = lambda td: torch.arange(4) == next(calls) % 4  # noqa: E731
    with pytest.raises(ts.ExportError, match=r"disagrees.*counter"):
        ts.export_onnx(
            ts.MaskedPolicy(masked_bandit(spaces.Discrete(4)), mask_hook=hook), tmp_path / "m.onnx"
        )
    assert not list(tmp_path.iterdir())


def test_a_rule_of_the_env_need_not_be_traceable(tmp_path):
    policy = ts.MaskedPolicy(masked_bandit(spaces.Discrete(4), branches))
    assert "action_mask" in Model(ts.export_onnx(policy, tmp_path / "m.onnx")).inputs
