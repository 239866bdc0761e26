import math
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.stats import chisquare

import torchspecs as ts
from tests.missions.test_missions import DOORS, draw, scenarios, set_door, team, three_doors
from torchspecs.missions.strategies import choose_by_weight, mixed

WEIGHTS = np.array([1.0, 0.0, 2.0, 5.0, 0.5])


def drawn(envs, agents, weights, repeats):
    return choose_by_weight(mixed(3, np.arange(envs)), agents, np.array(weights), repeats=repeats)


def chance_in_turn(order):
    return math.prod(WEIGHTS[m] / np.delete(WEIGHTS, order[:i]).sum() for i, m in enumerate(order))


@pytest.mark.parametrize("repeats", [True, False])
def test_each_assignment_is_as_likely_as_the_exact_sum_says(repeats):
    counts = Counter(map(tuple, drawn(40_000, 2, WEIGHTS, repeats).tolist()))
    assert len(counts) == (16 if repeats else 12)
    chances = [
        math.prod(WEIGHTS[[*pair]] / WEIGHTS.sum())
        if repeats
        else sum(chance_in_turn(list(order)) for order in permutations(pair)) / 2
        for pair in counts
    ]
    assert chisquare(list(counts.values()), 40_000 * np.array(chances)).pvalue > 0.01


@given(st.lists(st.sampled_from([0, 1e-300, 1e-9, 1, 1e100]), min_size=1).filter(any), st.data())
def test_a_weight_of_zero_is_never_drawn_and_no_mission_twice(weights, data):
    agents = data.draw(st.integers(1, np.count_nonzero(weights)))
    assert np.array(weights)[drawn(20, agents, weights, True)].all()
    rows = drawn(20, agents, weights, False)
    assert np.array(weights)[rows].all()
    assert all(len(set(row)) == agents for row in rows.tolist())


def test_new_weights_reach_the_next_episodes_through_other_wrappers():
    weights = {"a": 0, "b": 0, "c": 0}
    env = ts.with_mask(ts.with_missions(three_doors(), DOORS, apply=set_door, weights=weights))
    td = env.reset()
    env.set_mission_weights({"a": 0, "c": 0, "d": 0})
    batch = env.rollout(7, break_when_any_done=False, auto_reset=False, tensordict=td)
    assert batch["mission"].tolist() == [[3, 3, 3, 3, 1, 1, 1]] * 3
    env.set_mission_weights(None)
    assert env.rollout(30, break_when_any_done=False)["mission"].unique().numel() == 4


def test_equal_weights_give_the_same_episodes_as_none():
    assert draw(team(weights=dict.fromkeys(DOORS, 2), seed=1), 9) == draw(team(seed=1), 9)


def test_a_mission_without_weight_can_still_be_pinned_or_asked_for():
    env = team(weights={"a": 0, "b": 0}, pinned={"agent_0": "a"})
    assert set(draw(env, 20)) == {(0, 2, 3), (0, 3, 2)}
    assert draw(env, options={"missions": {"agent_1": "b"}})[0][:2] == (0, 1)


def test_weights_name_the_missions_of_a_scenario_or_of_a_function():
    weights = {"hall/a": 0, "b": 0, "c": 0, "x": 0, "maze/z": 0}
    env = team(None, scenarios=scenarios(), weights=weights, allow_repeats=True)
    assert draw(env, 4) == [(3, 3, 3), (1, 1, 1)] * 2


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"A": 1}, "unknown mission 'A'. Did you mean 'a'"),
        ({"a": -1}, "weight of mission 'a' is -1"),
        ({"a": math.nan}, "weight of mission 'a' is nan"),
        ({"a": math.inf}, "weight of mission 'a' is inf"),
        ({"a": "2"}, "expected a number"),
        ([1, 2, 3, 4], r"expected \{mission name: weight\}"),
        ({"a": 0, "b": 0}, "2 free missions with a weight above 0, and 3 agents.*allow_repeats"),
        (dict.fromkeys(DOORS, 0), "0 free missions"),
    ],
)
def test_wrong_weights_are_refused_and_change_nothing(weights, message):
    with pytest.raises(ts.TorchSpecsError, match=message):
        team(weights=weights)
    env, plain = (team(weights={"d": 9}, seed=0) for _ in "ab")
    with pytest.raises(ts.TorchSpecsError, match=message):
        env.set_mission_weights(weights)
    assert draw(env, 9) == draw(plain, 9)


def test_weights_need_a_random_draw():
    with pytest.raises(ts.SetupError, match="strategy='cycle' makes none"):
        team(strategy="cycle", weights={"a": 2})


def test_a_file_can_hold_weights_and_a_mission_of_that_name(tmp_path):
    file = tmp_path / "missions.yaml"
    file.write_text("Weights: {no: 0, 2: 1e-1}\nmissions: {no: {door: 1}, 2: {door: 2}}")
    assert set(draw(team(file, allow_repeats=True), 5)) == {(1, 1, 1)}
    file.write_text("weights: {door: 1}\nbars: {door: 2}")
    assert team(file, allow_repeats=True).mission_name(0) == "weights"
    file.write_text("weights: {bars: 3}\nbars: {door: 2}")
    with pytest.raises(ts.SetupError, match="Put the missions under 'missions'"):
        team(file, allow_repeats=True)
