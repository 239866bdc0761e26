"""The forms of an env's own mask. Gymnasium's sampler and MaskablePPO are the references."""

import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution

import torchspecs as ts
from tests.masking.offers import Fixed

T, F = True, False
FOUR, PAIR = spaces.Discrete(4), spaces.MultiDiscrete([2, 3])


def first_state(space, value, name="action_mask", **options):
    return ts.with_mask(Fixed(space, **{name: value}), **options).reset()


def mask_of(space, value, name="action_mask", **options):
    return first_state(space, value, name, **options)["action_mask"].tolist()


def flat(space, action):
    return tuple(spaces.flatten(space, action).tolist())


def played(space, value, steps, **options):
    simulator = Fixed(space, action_mask=value)
    ts.with_mask(simulator, **options).rollout(steps, break_when_any_done=False)
    return simulator.received


@pytest.mark.parametrize(
    "value",
    [
        [T, F, F, T],
        (1, 0, 0, 1),
        np.array([1.0, 0, 0, 1]),
        np.array([[1, 0], [0, 1]], np.uint8),
        torch.tensor([T, F, F, T]),
        [0, 3],
        [3, 0],
        {0, 3},
        range(0, 4, 3),
        np.array([0, 3], np.int32),
        torch.tensor([0, 3]),
        np.array([0.0, 3.0]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("name", ["action_mask", "valid_actions"])
def test_bools_and_indices_are_told_apart(name, value):
    assert mask_of(FOUR, value, name) == [T, F, F, T]


@pytest.mark.parametrize(
    ("value", "form", "expected"),
    [
        ([T, F, F, T], "forbidden", [F, T, T, F]),
        ([0, 3], "forbidden", [F, T, T, F]),
        ([], "forbidden", [T, T, T, T]),
        ([1, 0, 0, 1], "indices", [T, T, F, F]),
        ([2, 0, -1, -1], " Indices ", [T, F, T, F]),
    ],
)
def test_mask_form_says_how_to_read(value, form, expected):
    assert mask_of(FOUR, value, mask_form=form) == expected


@pytest.mark.parametrize("value", [{0: "left", 3: "right"}, {0: T, 1: F, 2: F, 3: T}])
def test_a_dict_allows_its_keys_or_those_that_are_true(value):
    assert mask_of(FOUR, value, "legal_actions") == [T, F, F, T]


def test_indices_are_the_simulators_own_numbers():
    space = spaces.Discrete(3, start=-1)
    assert mask_of(space, [-1, 1], "legal_actions") == [T, F, T]
    assert set(played(space, [T, T, F], 40)) == {-1, 0}


def test_the_indices_of_the_only_discrete_part_need_no_nesting():
    space = spaces.Dict(aim=spaces.Box(0, 1, (2,)), move=FOUR)
    assert mask_of(space, [0, 3], "legal_actions") == [T, F, F, T]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("valid_actions", [0, 7], r"numbers.*sizes \[4\]"),
        ("valid_actions", [0, 2, -1, -1], 'mask_form="indices"'),
        ("valid_actions", ["e2e4"], "function that converts"),
        ("valid_actions", {0: [1, 0, 0, 1], 1: [1, 1, 0, 0]}, "cannot be read"),
        ("mask", [0, -np.inf, 0, 0], "added to the logits"),
    ],
)
def test_a_mask_that_cannot_be_read_is_refused_with_the_cause(name, value, cause):
    with pytest.raises(ts.SetupError, match=cause):
        mask_of(FOUR, value, name)


def test_a_list_of_indices_keeps_its_reading_when_a_later_one_looks_like_bools():
    simulator = Fixed(spaces.Discrete(2), valid_actions=[1])
    env = ts.with_mask(simulator)
    simulator.info["valid_actions"] = [0, 1]
    assert env.reset()["action_mask"].tolist() == [T, T]


@pytest.mark.parametrize(
    ("space", "name", "value", "readings"),
    [
        (spaces.Discrete(2), "valid_actions", [0, 1], {"allowed": [F, T], "indices": [T, T]}),
        (
            spaces.MultiBinary(3),
            "action_mask",
            np.array([0, 1, 1], np.int8),
            {"allowed": [T, F, T, T, T, T], "gymnasium": [T, F, F, T, F, T]},
        ),
        (
            spaces.MultiDiscrete([2, 2]),
            "action_mask",
            np.array([[T, F], [T, F]]),
            {"allowed": [T, F, T, F], "joint": [T, T, T, F]},
        ),
    ],
)
def test_where_two_readings_fit_the_error_offers_each(space, name, value, readings):
    with pytest.raises(ts.MaskShapeError, match="more than one way") as raised:
        mask_of(space, value, name)
    for form, expected in readings.items():
        assert f'mask_form="{form}"' in str(raised.value)
        assert mask_of(space, value, name, mask_form=form) == expected


def test_what_was_always_accepted_keeps_its_reading():
    assert mask_of(spaces.Discrete(2), [0, 1]) == [F, T]
    assert mask_of(spaces.MultiDiscrete([2, 2]), [[T, F], [T, F]]) == [T, F, T, F]
    assert "joint_mask" not in first_state(spaces.MultiDiscrete([2, 2]), [T, F, F, T]).keys()


def test_rows_of_an_array_are_branches():
    rows = np.eye(2, 8, dtype=bool)
    assert mask_of(spaces.MultiDiscrete([8, 8]), rows) == rows.ravel().tolist()


@pytest.mark.parametrize("shape", [(5, 5), (4, 10), (2, 3, 2)])
def test_a_table_over_the_branches_is_a_joint_mask(shape):
    table = np.zeros(shape, bool)
    cells = {(0,) * len(shape), (1,) * len(shape), tuple(size - 1 for size in shape)}
    table[tuple(zip(*cells, strict=True))] = True
    space = spaces.MultiDiscrete(shape)
    assert first_state(space, table)["joint_mask"].tolist() == table.tolist()
    assert {tuple(action.tolist()) for action in played(space, table, 60)} == cells
    for value, name, form in [
        (table.ravel(), "action_mask", "joint"),
        (cells, "legal_actions", None),
    ]:
        assert (
            first_state(space, value, name, mask_form=form)["joint_mask"].tolist() == table.tolist()
        )
    assert (
        first_state(space, ~table, mask_form="forbidden")["joint_mask"].tolist() == table.tolist()
    )


@pytest.mark.parametrize("form", [None, "joint"])
def test_pairs_of_zeros_and_ones_are_no_table(form):
    space, pairs = spaces.MultiDiscrete([3, 2]), [(0, 1), (1, 0), (1, 1)]
    joint = first_state(space, pairs, "legal_actions", mask_form=form)["joint_mask"]
    assert joint.tolist() == [[F, T], [T, T], [F, F]]


def test_forbidden_does_not_settle_rows_against_pairs():
    with pytest.raises(ts.MaskShapeError, match="give True for allowed"):
        mask_of(spaces.MultiDiscrete([2, 2]), np.eye(2, dtype=bool), mask_form="forbidden")


def test_a_joint_rule_narrows_a_joint_mask():
    simulator = Fixed(spaces.MultiDiscrete([3, 3]), action_mask=np.tri(3, dtype=bool))
    env = ts.with_mask(simulator, ts.Joint(lambda td: np.tri(3, dtype=bool).T))
    assert env.reset()["joint_mask"].tolist() == np.eye(3, dtype=bool).tolist()


@pytest.mark.parametrize(
    ("space", "value", "options", "error", "cause"),
    [
        (FOUR, [1, 0, 1], {}, ts.MaskShapeError, r"\[3\]"),
        (FOUR, [0, 4], {"mask_form": "indices"}, ts.MaskValueError, r"\[0, 4\].*\[4\]"),
        (FOUR, [0.5, 0, 0, 1], {}, ts.MaskValueError, "0.5"),
        (FOUR, [0, -np.inf, 0, 0], {}, ts.MaskValueError, "inf"),
        (FOUR, ["up", "down"], {}, ts.MaskValueError, "action_mask"),
        (FOUR, [T, F, T, T], {"mask_form": "joint"}, ts.MaskShapeError, "combination"),
        (PAIR, np.ones(6, bool), {}, ts.MaskShapeError, 'mask_form="joint"'),
        (FOUR, [T] * 4, {"mask_form": "indexes"}, ts.SetupError, "indices"),
        (FOUR, [T] * 4, {"mask": [T] * 4}, ts.SetupError, "rule"),
        (FOUR, [T] * 4, {"idle_branches": "yes"}, ts.SetupError, "True or False"),
        (FOUR, [], {"mask_form": "indices"}, ts.NoLegalActionError, "no allowed action"),
    ],
)
def test_bad_input_names_its_cause(space, value, options, error, cause):
    with pytest.raises(error, match=cause):
        mask_of(space, value, **options)


def branch_masks(size):
    rows = st.lists(st.booleans(), min_size=size, max_size=size).filter(any)
    return rows.map(lambda row: np.array(row, np.int8))


def nested_like(nvec):
    if not nvec.ndim:
        return branch_masks(int(nvec))
    return st.tuples(*map(nested_like, nvec))


@st.composite
def masked_spaces(draw, depth=2):
    """A space, and a mask for its `sample`."""
    kinds = ["discrete", "multi", "binary"] + ["tuple", "dict"] * bool(depth)
    kind, shape = draw(st.sampled_from(kinds)), draw(st.sampled_from([(1,), (2,), (3,), (2, 2)]))
    if kind == "discrete":
        size = draw(st.integers(1, 4))
        return spaces.Discrete(size, start=draw(st.integers(-1, 1))), draw(branch_masks(size))
    cells = st.lists(st.integers(0, 2), min_size=math.prod(shape), max_size=math.prod(shape))
    values = np.reshape(draw(cells), shape)
    if kind == "multi":
        return spaces.MultiDiscrete(values + 1), draw(nested_like(values + 1))
    if kind == "binary":
        return spaces.MultiBinary(shape), values.astype(np.int8)
    children = draw(st.lists(masked_spaces(depth - 1), min_size=1, max_size=2))
    parts, masks = zip(
        *[(part, draw(st.sampled_from([mask, None]))) for part, mask in children], strict=True
    )
    if kind == "tuple":
        return spaces.Tuple(parts), masks
    return spaces.Dict(dict(zip("ba", parts, strict=False))), dict(zip("ba", masks, strict=False))


def values_seen(space, actions):
    """For each entry of the flattened action, the values that it took."""
    return [set(column) for column in zip(*(flat(space, one) for one in actions), strict=True)]


@given(masked_spaces(), st.booleans())
def test_it_allows_what_gymnasiums_sampler_draws(case, says_so):
    space, mask = case
    space.seed(0)
    expected = values_seen(space, [space.sample(mask=mask) for _ in range(70)])
    try:
        actions = played(space, mask, 70, mask_form="gymnasium" if says_so else None)
    except ts.MaskShapeError as error:
        assert not says_so
        assert 'mask_form="gymnasium"' in str(error)  # noqa: PT017
        return
    assert values_seen(space, actions) == expected


def test_two_leaves_a_switch_free():
    assert mask_of(spaces.MultiBinary(3), np.array([0, 1, 2], np.int8)) == [T, F, F, T, T, T]


@pytest.mark.parametrize(
    ("space", "shapes"),
    [
        (spaces.Discrete(6), [(6,), (1, 6), (2, 3), (6, 1)]),
        (spaces.MultiDiscrete([4, 4]), [(8,), (1, 8), (2, 4)]),
        (spaces.MultiDiscrete([2, 3]), [(5,), (1, 5)]),
        (spaces.MultiDiscrete([3, 3, 3, 3]), [(4, 3), (2, 6), (2, 2, 3)]),
        (spaces.MultiBinary(3), [(6,), (3, 2)]),
    ],
)
def test_it_allows_what_maskable_ppo_allows(space, shapes):
    size = int(np.prod(shapes[0]))
    for shape, dtype in itertools.product(shapes, [bool, np.int64, np.float32]):
        value = (np.arange(size) % 3 != 1).reshape(shape).astype(dtype)
        peer = make_masked_proba_distribution(space).proba_distribution(torch.zeros(1, size))
        peer.apply_masking(value)
        branches = getattr(peer, "distributions", None) or [peer.distribution]
        expected = torch.cat([branch.probs[0] > 0 for branch in branches]).tolist()
        assert mask_of(space, value) == mask_of(space, value.tolist()) == expected
