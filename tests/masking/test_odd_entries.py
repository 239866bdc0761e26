"""Entries that are no plain tensors reach rules and policies as TorchRL has them."""

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase, SerialEnv

import torchspecs as ts
from torchspecs.envs.collect import collect
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.envs.engine import env_of


class Counter(EnvBase):
    """Counts to 3. It shows the count as `size` floats and, with `text`, as that many letters."""

    def __init__(self, batch_size=(), size=1, text=False):
        super().__init__(batch_size=batch_size)
        spec = Composite(count=Unbounded((size,)))
        if text:
            spec["word"] = NonTensor(example_data="")
        self.observation_spec = spec.expand(batch_size)
        self.action_spec = Categorical(2, batch_size)
        self.size = size
        self.text = text

    def _shown(self):
        count = torch.full((*self.batch_size, self.size), float(self.count))
        td = TensorDict(count=count, done=count[..., :1] == 3, batch_size=self.batch_size)
        if self.text:
            word = "a" * self.count
            td["word"] = NonTensorStack(word, word) if self.batch_size else word
        return td

    def _reset(self, td):
        self.count = 0
        return self._shown()

    def _step(self, td):
        self.count += 1
        return self._shown().set("reward", torch.ones(*self.batch_size, 1))

    def _set_seed(self, seed):
        pass


def collected(env):
    batch, _ = collect(
        env_of(env), lambda state: as_batch(env.rand_action(as_tensordict(state))), 5
    )
    return as_tensordict(batch)


def second_action_after_the_start(td, has_begun):
    allowed = [[True, has_begun(one)] for one in (td.unbind(0) if td.ndim else [td])]
    return torch.tensor(allowed).reshape(*td.batch_size, 2)


@pytest.mark.parametrize("batch_size", [(), (2,)])
def test_a_rule_reads_text_and_a_batch_keeps_it(batch_size):
    def rule(td):
        return second_action_after_the_start(td, lambda one: one["word"] != "")

    batch = collected(ts.with_mask(Counter(batch_size, text=True), rule))[0]
    assert list(batch["word"]) == ["", "a", "aa", "", "a"]
    assert batch["action_mask"][:, 1].tolist() == [False, True, True, False, True]


def test_a_rule_reads_an_entry_whose_shape_differs_between_the_envs():
    def rule(td):
        return second_action_after_the_start(td, lambda one: bool(one["count"].any()))

    env = ts.with_mask(SerialEnv(2, [Counter, lambda: Counter(size=2)]), rule)
    for batch in (env.rollout(5, break_when_any_done=False), collected(env)):
        assert batch["action_mask"][..., 1].tolist() == [[False, True, True, False, True]] * 2
