"""Boxes of integers, and huge bounds that stand for none."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from torchrl.envs import GymWrapper, check_env_specs

import torchspecs as ts
from tests.policies.acting.sims import Sampler, assert_follows, opinionated
from torchspecs.spec.records import as_record, from_record
from torchspecs.torchrl.spec import spec_of

BOXES = [
    spaces.Box(-100, 100, (), np.int8),
    spaces.Box(np.array([[-1, 0], [250, 3]]), np.array([[1, 0], [255, 9]]), dtype=np.int64),
    spaces.Box(0, 255, (2,), np.uint8),
    spaces.Box(0, 1, (3,), bool),
    spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Box(-2, 2, (), np.int8)]),
]


@pytest.mark.parametrize("space", BOXES, ids=str)
def test_the_simulator_gets_arrays_of_its_own_box(space):
    simulator = Sampler(actions=space)
    env = ts.with_mask(simulator)
    check_env_specs(env)
    policy = opinionated(ts.MaskedPolicy(env))
    loaded = ts.MaskedPolicy(from_record(as_record(spec_of(env))))
    loaded.load_state_dict(policy.state_dict())
    actions = assert_follows(
        env, simulator, policy, lambda: loaded.act(simulator.seen, simulator.mask)
    )
    assert isinstance(actions[0][1] if isinstance(space, spaces.Tuple) else actions[0], np.ndarray)
    assert ts.ActionSpec.of(space).to_gymnasium() == space


@given(st.integers(-128, 127), st.data())
def test_choice_n_of_a_box_is_its_low_plus_n(low, data):
    high = data.draw(st.integers(low, 127))
    value = data.draw(st.integers(low, high))
    simulator = Sampler(actions=spaces.Box(low, high, (1,), np.int8), masked=False)
    env = ts.with_mask(simulator, lambda td: np.arange(low, high + 1) == value)
    env.rand_step(env.reset())
    assert simulator.got.tolist() == [value]


def test_torchrls_bounded_integers_from_0_are_branches():
    simulator = Sampler(actions=spaces.Box(0, 3, (2,), np.int64), masked=False)
    env = ts.with_mask(GymWrapper(simulator), lambda td: [[0, 0, 0, 1], [0, 1, 0, 0]])
    for policy in (None, ts.MaskedPolicy(env)):
        env.rollout(2, policy)
        assert simulator.got.tolist() == [3, 1]


def test_random_actions_take_huge_bounds_for_none():
    top = np.finfo(np.float32).max
    low, high = [-1e10, -top, 5, -1e10, 0, 3e9], [1e10, top, 1e10, -2, 1e9, 9e9]
    torch.manual_seed(0)
    drawn = ts.ActionSpec(6, low=low, high=high).random_action(4000).continuous.double()
    half = (2 / np.pi) ** 0.5
    np.testing.assert_allclose(drawn.mean(0)[:4], [0, 0, 5 + half, -2 - half], atol=0.06)
    np.testing.assert_allclose(drawn.std(0)[:2], 1, atol=0.06)
    np.testing.assert_allclose(drawn.mean(0)[4:], [5e8, 6e9], rtol=0.05)
