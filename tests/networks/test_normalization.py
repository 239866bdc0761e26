import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from torchrl.data import Unbounded

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners
from tests.export.models import Watcher
from torchspecs.networks.normalization import Standardizer
from torchspecs.torchrl.policies.base import actor_of


@given(
    seed=st.integers(0, 999),
    centre=st.sampled_from([0, -3, 5000, 1e9]),
    sizes=st.lists(st.integers(1, 40), min_size=2, max_size=5),
)
def test_batches_of_any_size_give_the_mean_and_deviation_of_all_rows(seed, centre, sizes):
    values = np.random.default_rng(seed).normal(centre, [1e-2, 30], (sum(sizes), 2))
    entry = Standardizer(Unbounded((2,), dtype=torch.float64))
    for batch in torch.from_numpy(values).split(sizes):
        entry.update(batch)
    expected = (values - values.mean(0)) / values.std(0)
    np.testing.assert_allclose(entry(torch.from_numpy(values)), expected, atol=1e-3)


def test_flags_are_left_alone_a_constant_is_not_amplified_and_an_outlier_is_clipped():
    entry = Standardizer(Unbounded((4,)))
    entry.update(torch.tensor([[0, 0, 0.1, 2], [1, 0, 0.1, 4], [0, 0, 0.1, 3]]))
    seen = torch.tensor([1, 1, 0.6, -1e30])
    assert entry(seen).tolist() == pytest.approx([1, 1, 0.5, -10])


def normalizer_of(env, net=None):
    owner = actor_of(ts.MaskedPolicy(env, net)).net
    owner.normalize(True)
    return owner.normalizer


def test_only_measurements_are_normalised():
    space = spaces.Dict(
        board=spaces.Box(0, 1, (2,), np.int8),
        camera=spaces.Box(0, 255, (16, 16, 3), np.uint8),
        counts=spaces.Box(0, 9000, (2,), np.int32),
        flags=spaces.MultiBinary(2),
        kind=spaces.Discrete(5),
        speed=spaces.Box(0, 1, ()),
    )
    assert normalizer_of(ts.with_mask(Watcher(space, spaces.Discrete(2)))).keys == [
        "counts",
        "speed",
    ]


def test_whole_numbers_that_a_users_net_looks_up_stay_whole():
    env = ts.with_mask(Watcher(spaces.Box(0, 9, (), np.int64), spaces.Discrete(2)))
    assert normalizer_of(env, torch.nn.Embedding(10, 2)) is None


def test_agents_that_do_not_act_are_left_out_of_the_statistics():
    env = ts.with_mask(ParallelRunners())
    batch, normalizer = env.rollout(4, break_when_any_done=False), normalizer_of(env)
    normalizer.update(batch[None])
    agents = batch["runner"]
    assert not agents["active"].all()
    assert normalizer.entries[0].shift == agents["observation"][agents["active"]].mean()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_is_named_and_spoils_nothing(value):
    env = ts.with_mask(Watcher(spaces.Box(0, 9, (2,)), spaces.Discrete(2)))
    batch, normalizer = env.rollout(3), normalizer_of(env)
    batch["observation"][1, 0] = value
    with pytest.raises(ts.SetupError, match=f"'observation' holds {value}"):
        normalizer.update(batch)
    assert not normalizer.entries[0].moments.any()


def test_finite_values_whose_sum_overflows_are_counted():
    env = ts.with_mask(Watcher(spaces.Box(0, 9, (2,)), spaces.Discrete(2)))
    batch, normalizer = env.rollout(3), normalizer_of(env)
    batch["observation"].fill_(3e38)
    normalizer.update(batch)
    assert normalizer.entries[0].shift.tolist() == pytest.approx([3e38, 3e38])


def test_a_single_number_has_statistics_too():
    entry = Standardizer(Unbounded(()))
    entry.update(torch.tensor([2.0, 2.0]))
    entry.update(torch.tensor([6.0, 6.0]))
    assert (entry.shift.item(), entry.scale.item()) == (4, 0.5)
