"""A TorchRL env class as a factory: its metaclass hides its signature."""

from functools import partial

import pytest
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import torchspecs as ts


class Batch(EnvBase):
    def __init__(self, num_envs, size=2):
        super().__init__(batch_size=(num_envs,))
        self.observation_spec = Composite(observation=Unbounded((num_envs, 1)), shape=(num_envs,))
        self.action_spec = Categorical(size, (num_envs,))

    def _reset(self, tensordict=None, **kwargs):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        return self._reset().update(self.full_reward_spec.zero()).update(self.full_done_spec.zero())

    def _set_seed(self, seed):
        pass


FACTORIES = [Batch, partial(Batch, size=5, spec_locked=True), f"{__name__}:Batch"]


@pytest.mark.parametrize("factory", FACTORIES)
def test_an_env_class_gets_num_envs(factory):
    ts.register("test/class", factory)
    env = ts.make("test/class", num_envs=3, size=4, spec_locked=True)
    assert type(env.base_env) is Batch
    assert env.reset()["action_mask"].shape == (3, 4)
    assert ts.make("test/class").batch_size == (1,)


class Needy(Batch):
    def __init__(self, level, num_envs=1):
        super().__init__(num_envs)


@pytest.mark.parametrize(
    ("factory", "kwargs", "named"),
    [(Batch, {"sise": 3}, "sise"), (Needy, {}, "level"), (partial(Batch, sise=3), {}, "sise")],
)
def test_a_bad_argument_of_an_env_class_is_named(factory, kwargs, named):
    ts.register("test/class", factory)
    with pytest.raises(ts.SetupError, match=named):
        ts.make("test/class", num_envs=2, **kwargs)
