"""Small batched envs, and a float64 reference, for the tests of the losses."""

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, OneHot, Unbounded
from torchrl.envs import EnvBase

FLAGS = ("done", "terminated", "truncated")


class Market(EnvBase):
    """Each step, 3 of 8 actions are on offer, and a coin says whether high or low ones pay.

    Only the mask says which are on offer; any other action costs 1. Episodes last 3 steps.
    """

    def __init__(self, agents=None, *, masked=True, one_hot=False, envs=16, truncates=False):
        super().__init__(batch_size=(envs,))
        self.prefix, self.masked, self.one_hot = ("agents",) if agents else (), masked, one_hot
        self.rows, self.truncates = (envs, agents) if agents else (envs,), truncates
        observed = {"observation": Unbounded((2,))}
        if masked:
            observed["action_mask"] = Binary(8, dtype=torch.bool)
        self.observation_spec = self._spec(observed)
        self.full_action_spec = self._spec({"action": OneHot(8) if one_hot else Categorical(8)})
        self.full_reward_spec = self._spec({"reward": Unbounded((1,))})
        flags = {name: Categorical(2, (1,), dtype=torch.bool) for name in FLAGS}
        self.full_done_spec = Composite(flags).expand(envs)

    def _spec(self, leaves):
        spec = Composite(leaves)
        if self.prefix:
            spec = Composite(agents=spec.expand(self.rows[1]))
        return spec.expand(self.batch_size)

    def _deal(self, **entries):
        self.offer = torch.rand(*self.rows, 8).argsort(-1) < 3
        self.coin = torch.randint(2, (*self.rows, 1)) * 2.0 - 1
        entries["observation"] = torch.cat([self.coin, torch.full_like(self.coin, self.t / 3)], -1)
        if self.masked:
            entries["action_mask"] = self.offer
        td = TensorDict(entries, self.rows)
        td = TensorDict({"agents": td}, self.batch_size) if self.prefix else td
        over = torch.full((*self.batch_size, 1), self.t == 3)
        flags = (over, over & (not self.truncates), over & self.truncates)
        return td.update(dict(zip(FLAGS, flags, strict=True)))

    def _reset(self, tensordict=None, **kwargs):
        self.t = 0
        return self._deal()

    def _step(self, tensordict):
        action = tensordict.get((*self.prefix, "action"))
        action = (action.long().argmax(-1) if self.one_hot else action).unsqueeze(-1)
        pay = 0.5 + self.coin * (action / 7 - 0.5)
        self.t += 1
        return self._deal(reward=torch.where(self.offer.gather(-1, action), pay, -1.0))

    def _set_seed(self, seed):
        pass


class Table(Market):
    """A Market whose agents take turns, in random order. All are paid at random on every step."""

    def __init__(self, agents=2, envs=4, length=7, truncates=False):
        super().__init__(agents, envs=envs, truncates=truncates)
        self.length = length
        self.observation_spec["agents", "active"] = Categorical(2, self.rows, dtype=torch.bool)

    def _deal(self, **entries):
        td = super()._deal(**{key: torch.randn_like(value) for key, value in entries.items()})
        td["agents", "observation"] = torch.randn(*self.rows, 2)
        td["agents", "active"] = torch.rand(self.rows).argsort(-1) == 0
        over = torch.full((*self.batch_size, 1), self.t == self.length)
        flags = (over, over & (not self.truncates), over & self.truncates)
        return td.update(dict(zip(FLAGS, flags, strict=True)))


class Constant(torch.nn.Module):
    """The same learnable outputs in every state."""

    def __init__(self, values):
        super().__init__()
        self.values = torch.nn.Parameter(torch.tensor(values, dtype=torch.float32))

    def forward(self, observation):
        return self.values.expand(*observation.shape[:-1], -1)


def play(env, policy=None, steps=6):
    with torch.no_grad():
        return env.rollout(steps, policy, break_when_any_done=False).contiguous()


def exact(tensor):
    return tensor.detach().double().numpy()


def linear(layer, observation):
    """A linear layer's output, in float64."""
    return exact(observation) @ exact(layer.weight).T + exact(layer.bias)


def best_allowed(values, mask):
    return np.where(np.asarray(mask), values, -np.inf).max(-1)


def taken(values, action):
    return np.take_along_axis(values, np.asarray(action)[..., None], -1)[..., 0]


def total(out):
    return sum(value for name, value in out.items() if name.startswith("loss"))


def gradients(loss, batch):
    """The summed loss and the gradient of every trained parameter, as one vector."""
    value = total(loss(batch.clone()))
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    return torch.cat(
        [value.detach()[None], *(g.flatten() for g in torch.autograd.grad(value, weights))]
    )
