"""`act` takes what a simulator gives, and gives what the tensordict path would send it."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings, strategies as st
from torchrl.envs import GymEnv, SerialEnv

import torchspecs as ts
from tests.policies.acting.sims import (
    BOX,
    Sampler,
    assert_follows,
    assert_same,
    greedily,
    opinionated,
    prefers,
)
from torchspecs.spec.records import as_record, from_record
from torchspecs.torchrl.spec import spec_of

STARTS = st.integers(-2, 3)
CHOICES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=STARTS),
    st.builds(lambda s: spaces.MultiDiscrete([3, 2], np.int32, start=[s, 1]), STARTS),
    st.builds(spaces.MultiDiscrete, st.just([[2, 3], [4, 2]])),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
SHAPES = st.sampled_from([(), (1,), (3,), (2, 3)])
FLOATS = st.builds(
    spaces.Box, st.just(-2), st.just(3), SHAPES, st.sampled_from([np.float32, np.float64])
)
INTEGERS = st.builds(spaces.Box, st.just(-2), st.just(3), SHAPES, st.just(np.int8))


def nested(leaves):
    def around(inner):
        names = st.sampled_from(["a", "b", "observation"])
        return st.one_of(
            st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=2)),
            st.builds(spaces.Dict, st.dictionaries(names, inner, min_size=1)),
        )

    return st.recursive(leaves, around, max_leaves=3)


def through_a_file(value, **options):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), **options)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(nested(CHOICES | FLOATS | INTEGERS), nested(CHOICES | CHOICES | FLOATS), st.booleans())
def test_act_equals_the_tensordict_path_and_so_does_a_stored_run(observations, actions, q):
    simulator = Sampler(observations, actions)
    has_mask = bool(ts.ActionSpec.of(actions).discrete_branches)
    env = ts.with_mask(simulator, mask_form="allowed" if has_mask else None)
    kind = ts.MaskedQPolicy if q and ts.ActionSpec.of(actions).is_discrete else ts.MaskedPolicy
    policy = opinionated(kind(env))
    loaded = kind(from_record(through_a_file(as_record(spec_of(env)), weights_only=True)))
    loaded.load_state_dict(policy.state_dict())
    seen = []

    def act():
        seen.append((simulator.seen, simulator.mask))
        assert_same(loaded.act(*seen[-1]), action := policy.act(*seen[-1]))
        return action

    taken = assert_follows(env, simulator, policy, act, steps=3)
    vector = gym.vector.utils
    stacked = vector.create_empty_array(observations, 3)
    stacked = vector.concatenate(observations, [one for one, _ in seen], stacked)
    masks = None if simulator.mask is None else np.stack([mask for _, mask in seen])
    expected = vector.concatenate(actions, taken, vector.create_empty_array(actions, 3))
    assert_same(policy.act(stacked, masks), expected)


@pytest.fixture(scope="module")
def policy():
    space = spaces.Dict(grid=spaces.Box(-1, 1, (20, 3)), phase=spaces.Discrete(3, start=1))
    return opinionated(ts.MaskedPolicy(ts.with_mask(Sampler(space, masked=False))))


GRIDS = np.random.default_rng(0).uniform(-1, 1, (12, 20, 3)).astype(np.float32)


@pytest.mark.parametrize(
    "convert",
    [
        lambda grid: grid.tolist(),
        lambda grid: grid.astype(np.float64),
        lambda grid: torch.tensor(grid, requires_grad=True),
        lambda grid: list(torch.tensor(grid)),
        lambda grid: np.asfortranarray(grid),
        lambda grid: grid[::-1].copy()[::-1],
        lambda grid: np.broadcast_to(grid, grid.shape),
        lambda grid: grid.ravel(),
    ],
)
def test_any_container_of_the_same_numbers_gives_the_same_action(policy, convert):
    expected = policy.act({"grid": GRIDS, "phase": np.full(12, 2)}).tolist()
    assert len(set(expected)) > 2
    phases = [2, 2.0, np.int8(2), torch.tensor(2), np.array([2]), np.array(2)] * 2
    pairs = zip(GRIDS, phases, strict=True)
    assert [policy.act({"grid": convert(g), "phase": p, "note": "x"}) for g, p in pairs] == expected


def test_a_batch_may_be_a_list_of_observations_have_two_axes_or_be_empty(policy):
    expected = policy.act({"grid": GRIDS, "phase": np.ones(12)})
    assert_same(policy.act([{"grid": grid, "phase": 1} for grid in GRIDS]), expected)
    square = {"grid": GRIDS.reshape(3, 4, 20, 3), "phase": np.ones((3, 4))}
    assert_same(policy.act(square), expected.reshape(3, 4))
    assert_same(policy.act({"grid": GRIDS[:0], "phase": []}), expected[:0])
    many = {"grid": np.tile(GRIDS, (100, 1, 1)), "phase": np.ones(1200)}
    assert_same(policy.act(many), np.tile(expected, 100))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": GRIDS[0].T}, r"'grid' has shape \[3, 20\]; expected \[20, 3\].*swapped"),
        ({"grid": GRIDS[0, :19]}, r"'grid' has shape \[19, 3\]"),
        ({"grid": np.where(GRIDS[0] > 0.9, np.nan, 0)}, "'grid' holds NaN"),
        ({"grid": [[1, 2], [3]]}, "'grid' is .* expected numbers"),
        ({"grid": GRIDS}, r"'grid' has the batch axes \[12\], and 'phase' has \[\]"),
        ({"grid": None}, "reads 'grid', and the observation has the keys"),
        ({"phase": 0}, "'phase' holds 0; expected a whole number from 1 to 3"),
        ({"phase": 4}, "'phase' holds 4"),
        ({"phase": 1.5}, "'phase' holds 1.5"),
        ({"phase": "1"}, "'phase' is '1'"),
    ],
)
def test_a_bad_observation_is_named(policy, change, message):
    with pytest.raises(ts.TorchSpecsError, match=message):
        policy.act({"grid": GRIDS[0], "phase": 1} | change)


def test_the_whole_result_of_reset_is_recognised():
    simulator = Sampler(masked=False)
    with pytest.raises(ts.SpecError, match="pass its first item"):
        ts.MaskedPolicy(ts.with_mask(simulator)).act(simulator.reset())


def test_torchrls_one_hot_encodings_stay_inside():
    env = ts.with_mask(GymEnv("FrozenLake-v1"))
    policy, td = opinionated(ts.MaskedPolicy(env)), env.reset()
    for state in range(16):
        td["observation"] = torch.eye(16, dtype=td["observation"].dtype)[state]
        expected = int(greedily(policy, td.copy())["action"].long().argmax())
        assert_same(policy.act(state), expected)
        assert_same(policy.act(td["observation"]), expected)


def test_the_workers_of_a_batch_pass_on_what_their_simulators_take():
    def make():
        return ts.with_mask(Sampler(actions=spaces.Discrete(3, start=7)))

    policy = prefers(SerialEnv(2, make), 2, 1, 0)
    assert policy.act([0, 0, 0], [0, 1, 1]) == 8


def test_act_follows_weights_that_change_and_a_copy_has_its_own():
    env = ts.with_mask(Sampler(masked=False))
    policy, seen = prefers(env, 1, 0, 0, 0, 0), np.zeros(3)
    assert policy.act(seen) == 0
    kept = copy.deepcopy(policy)
    policy.load_state_dict(prefers(env, 0, 1, 0, 0, 0).state_dict())
    assert policy.act(seen) == 1
    policy.load_state_dict(prefers(env, 0, 0, 1, 0, 0).state_dict(), assign=True)
    assert policy.act(seen) == 2
    assert policy.double().act(seen) == 2
    assert kept.act(seen) == 0
    assert through_a_file(policy, weights_only=False).act(seen) == 2


def test_act_follows_every_change_of_the_default_network():
    env = ts.with_mask(Sampler(masked=False))
    policy = opinionated(ts.MaskedPolicy(env))
    readings = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    other = opinionated(ts.MaskedPolicy(env), seed=2).state_dict()
    last_layer = [part for part in policy.modules() if isinstance(part, torch.nn.Linear)][-1]
    answers = set()
    for change in (
        lambda: None,
        lambda: opinionated(policy, seed=1),
        lambda: policy.load_state_dict(other, assign=True),
        lambda: last_layer.register_forward_hook(lambda module, given, scores: -scores),
    ):
        change()
        states = (env.reset().set("observation", one) for one in readings)
        expected = tuple(greedily(policy, td)["action"].item() for td in states)
        assert tuple(policy.act(one) for one in readings) == expected
        answers.add(expected)
    assert len(answers) == 4


def test_a_subclass_and_a_module_hook_are_not_bypassed():
    class Contrary(ts.MaskedPolicy):
        def forward(self, td):
            return super().forward(td.set("action_mask", td["action_mask"] & (torch.arange(5) > 0)))

    env = ts.with_mask(Sampler())
    assert prefers(env, 2, 1, 0, 0, 0, kind=Contrary).act([0, 0, 0], [1] * 5) == 1
    policy = prefers(env, 2, 1, 0, 0, 0)
    policy.register_forward_hook(lambda module, given, td: td.set("action", td["action"] + 4))
    assert policy.act([0, 0, 0], [1] * 5) == 4


@pytest.mark.parametrize("kind", [ts.MaskedPolicy, ts.MaskedQPolicy])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_greedy_call_changes_nothing_of_the_callers(kind, hooked):
    def vandal(td):
        td["observation"].zero_()
        return td["action_mask"].fill_(True)

    net = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 5))
    policy = kind(ts.with_mask(Sampler()), net, mask_hook=vandal if hooked else None)
    seen, mask = np.float32([-1, 1, -1]), np.arange(5) == 3
    before = torch.get_rng_state()
    assert policy.act(seen, mask) == 3
    assert seen.tolist() == [-1, 1, -1]
    assert mask.sum() == 1
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("hook", [None, lambda td: [True] * 5])
def test_draws_follow_the_masked_softmax(hook):
    env = ts.with_mask(gym.vector.SyncVectorEnv([Sampler]))
    policy, mask = prefers(env, 9, 0, 1, 2, 9, mask_hook=hook), np.tile([0, 1, 1, 1, 0], (800, 1))
    torch.manual_seed(0)
    draws = [policy.act(np.zeros((800, 3)), mask, greedy=False) for _ in range(10)]
    expected = np.array([0, 1, np.e, np.e**2, 0]) / (1 + np.e + np.e**2)
    np.testing.assert_allclose(np.bincount(np.ravel(draws), minlength=5) / 8000, expected, rtol=0.1)


def test_a_q_policy_explores_by_its_epsilon():
    policy = prefers(
        ts.with_mask(Sampler(BOX)), 9, 0.1, 0, 0, 0, kind=ts.MaskedQPolicy, epsilon=0.4
    )
    torch.manual_seed(0)
    draws = policy.act(np.zeros((800, 3)), np.tile([0, 1, 1, 0, 0], (800, 1)), greedy=False)
    assert set(draws) == {1, 2}
    assert (draws == 2).mean() == pytest.approx(0.2, abs=0.05)


def test_a_tuple_may_come_as_a_list_or_an_array_but_not_with_another_length():
    policy = opinionated(ts.MaskedPolicy(ts.make("gym/Blackjack-v1")))
    hands = [(total, card, card % 2) for total in range(12, 22) for card in (1, 4, 9)]
    expected = policy.act(hands).tolist()
    assert set(expected) == {0, 1}
    for convert in (tuple, list, np.array):
        assert [policy.act(convert(hand)) for hand in hands] == expected
    with pytest.raises(ts.SpecError, match="4 items; expected a tuple of 3"):
        policy.act((14, 3, 0, 1))


@pytest.mark.parametrize("kind", [ts.MaskedPolicy, ts.MaskedQPolicy])
def test_an_infinite_observation_that_spoils_the_scores_is_named(kind):
    with pytest.raises(ts.SpecError, match="'observation' holds inf"):
        kind(ts.with_mask(Sampler())).act([np.inf, -np.inf, 1e300], [1] * 5)
