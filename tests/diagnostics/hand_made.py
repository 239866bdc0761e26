"""A TorchRL env written by hand, in which each slip of a real one can be made."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

MASK = ("agents", "action_mask")
SHAPE = (2, 3, 5)


def mask_at(place):
    """Two of five actions."""
    return (torch.arange(5) - place.long()) % 5 < 2


class Walk(EnvBase):
    """2 envs of 3 agents, each at one of 5 places, which decides its mask."""

    def __init__(self, slip=None, spec=None, key=MASK, noise=0.0):
        super().__init__(batch_size=(2,))
        self.slip, self.key, self.noise = slip, key, noise
        self.place, self.time = torch.zeros(2, 3, 1), 0
        self.buffer = mask_at(self.place)
        seen = Composite(
            agents=Composite(observation=Unbounded((2, 3, 1)), shape=(2, 3)), shape=(2,)
        )
        self.spec = Binary(5, SHAPE, dtype=torch.bool) if spec is None else spec
        if slip not in ("no mask", "no spec"):
            seen[key] = self.spec
        self.observation_spec = seen
        actions = Composite(action=Categorical(5, (2, 3)), shape=(2, 3))
        self.full_action_spec = Composite(agents=actions, shape=(2,))
        self.reward_spec = Unbounded((2, 1))

    def _state(self, call):
        before = mask_at(self.place)
        if call == "reset":
            self.place = torch.randint(5, (2, 3, 1)).float()
        else:
            self.place = (self.place + torch.randint(2, (2, 3, 1))) % 5
        mask = mask_at(self.place)
        if self.slip == "aliased":
            mask = self.buffer.copy_(mask)
        elif self.slip == f"late {call}":
            mask = before
        elif self.slip == "empty" and self.time == 3:
            mask[1, 2] = False
        elif self.slip == "empty at the end" and self.time == 6:
            mask[:] = False
        elif self.slip == "unused":
            mask[..., 0], mask[..., 4] = True, False
        if self.spec.shape != SHAPE:
            mask = torch.ones(self.spec.shape)
        seen = self.place + self.noise * torch.rand(2, 3, 1)
        td = TensorDict(agents=TensorDict(observation=seen, batch_size=(2, 3)), batch_size=(2,))
        if self.slip not in ("no mask", f"none on {call}"):
            td[self.key] = mask.to(self.spec.dtype)
        return td.set("done", torch.full((2, 1), self.time == 6))

    def _reset(self, tensordict=None, **kwargs):
        self.time = 0
        return self._state("reset")

    def _step(self, tensordict):
        self.time += 1
        return self._state("step").set("reward", torch.zeros(2, 1))

    def _set_seed(self, seed):
        pass


def obedient(td):
    scores = torch.rand(SHAPE) + td[MASK]
    return td.set(("agents", "action"), scores.argmax(-1))


def writing(fn, key=MASK):
    return TensorDictModule(fn, in_keys=[("agents", "observation")], out_keys=[key])
