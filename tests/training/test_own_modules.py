"""A user's module is replayed only if its `forward` can give nothing else the next time."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import torchspecs as ts
from tests.toys import Ring
from torchspecs.policy.recorded_net import is_static
from torchspecs.torchrl.policies.base import actors_of

SETTINGS = {"scale": 1.0}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(1, 8), nn.Linear(8, 8)])
        self.last = nn.Linear(16, 4)
        self.gain = nn.Parameter(torch.ones(4))
        self.register_buffer("calls", torch.zeros(()))
        self.temperature = 1.0
        self.mean = torch.zeros(1)

    def forward(self, x, memory=None):
        for layer in self.layers:
            x = functional.silu(layer(x))
        return self.last(torch.cat([x, x.tanh()], dim=-1)) * self.gain

    def logits(self, x):
        return Plain.forward(self, x)

    @property
    def size(self):
        return self.temperature


def stores(self, x):
    self.calls = self.calls + 1
    return x


def closed_over(scale):
    return lambda self, x: x * scale[0]


def imports(self, x):
    from random import random

    return x * random()


CHANGING = {
    "a setting": lambda self, x: x / self.temperature,
    "a tensor that is not registered": lambda self, x: x - self.mean,
    "a property": lambda self, x: x / self.size,
    "a method": lambda self, x: self.logits(x),
    "the mode": lambda self, x: x * self.training,
    "a layer's setting": lambda self, x: x * self.last.in_features,
    "a global": lambda self, x: x * SETTINGS["scale"],
    "a closure": closed_over([1.0]),
    "a default": lambda self, x, scale=SETTINGS: x * scale["scale"],
    "an inner function": lambda self, x: (lambda: x * SETTINGS["scale"])(),
    "NumPy": lambda self, x: x + np.sin(x),
    "values in a new tensor": lambda self, x: torch.tensor([x[0], x[1]]),
    "a count in place": lambda self, x: x + self.calls.add_(1),
    "a store": stores,
    "an import": imports,
}


def is_replayed(net):
    (actor,) = actors_of(ts.MaskedPolicy(ts.with_mask(Ring()), net))
    return is_static(actor.net)


@pytest.mark.parametrize("name", CHANGING)
def test_a_forward_that_may_change_is_not_replayed(name):
    assert not is_replayed(type("Own", (Plain,), {"forward": CHANGING[name]})())


@pytest.mark.parametrize("compiled", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_compiled_module_runs_as_it_is(compiled):
    assert not is_replayed(compiled(nn.Sequential(nn.Linear(1, 3))))


def test_a_layer_with_a_mode_keeps_its_owner_from_being_replayed():
    net = Plain()
    assert is_replayed(net)
    net.layers.append(nn.Dropout())
    assert not is_replayed(net)


def test_a_replayed_module_trains_as_one_that_runs_every_time(tmp_path):
    def weights(kind):
        torch.manual_seed(0)
        net = kind()
        sizes = {"frames": 96, "num_envs": 2, "steps": 16, "minibatch": 16, "eval_episodes": 1}
        ts.train(Ring, net=net, lr=0.01, seed=0, out=tmp_path, overwrite=True, **sizes)
        return net.state_dict()

    eager = type("Own", (Plain,), {"forward": CHANGING["a method"]})
    trained = weights(Plain)
    assert not trained["gain"].equal(torch.ones(4))
    torch.testing.assert_close(trained, weights(eager), atol=1e-4, rtol=1e-3)
