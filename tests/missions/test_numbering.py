"""A mission's number follows its name."""

from itertools import count

import pytest
from hypothesis import given, strategies as st

import torchspecs as ts
from tests.missions.test_missions import DOORS, Doors, set_door
from torchspecs.missions.numbering import extended, numbers_by_name, numbers_of

NAMES = st.lists(st.sampled_from("abcdefg"), min_size=1, unique=True)


def with_doors(missions, **options):
    return ts.with_missions(Doors(), missions, apply=set_door, seed=0, **options)


@pytest.mark.parametrize("size", [lambda rng: 4, lambda rng: 1, lambda rng: rng.integers(1, 5)])
def test_a_function_may_give_its_names_in_any_order_and_any_subset(size):
    env = with_doors(lambda rng: {n: DOORS[n] for n in rng.permutation([*DOORS])[: size(rng)]})
    pairs = set()
    for _ in range(100):
        td, name = env.reset(), env.assignment().names["agent"]
        assert env.mission_name(td["mission"]) == name
        assert td["observation"] == DOORS[name]["door"]
        pairs.add((name, int(td["mission"])))
    assert len(pairs) == env.observation_spec["mission"].space.n == 4


def test_a_scenario_that_is_passed_to_reset_keeps_the_known_numbers():
    env = with_doors(DOORS)
    other = ts.Scenario("other", {"d": DOORS["d"], "new": DOORS["a"], "b": DOORS["b"]})
    resets = (env.reset(options={"scenario": other, "missions": {"agent": n}}) for n in "db")
    assert [int(td["mission"]) for td in resets] == [3, 1]
    assert env.reset(options={"scenario": other, "missions": {"agent": "new"}})["mission"] == 0


def test_a_function_that_ignores_its_generator_is_called_once_per_episode():
    calls = count()
    env = with_doors(lambda rng: {"next": {"door": next(calls)}})
    assert [int(env.reset()["observation"]) for _ in range(3)] == [1, 2, 3]


def test_names_that_never_repeat_are_refused_and_a_list_goes_by_position():
    env = with_doors(lambda rng: {str(rng.random()): DOORS[n] for n in "ab"}, strategy="cycle")
    with pytest.raises(ts.SetupError, match="return a list"):
        env.reset()
    env = with_doors(lambda rng: [DOORS[n] for n in rng.permutation(["a", "b"])], strategy="cycle")
    assert [int(env.reset()["mission"]) for _ in range(4)] == [0, 1, 0, 1]


@given(NAMES, NAMES)
def test_known_names_keep_their_numbers_and_no_two_share_one(known, names):
    numbers = numbers_of(names, known, max(len(known), len(names)))
    assert len(set(numbers)) == len(names)
    assert all(known[n] == name for n, name in zip(numbers, names, strict=True) if name in known)


@given(*[st.dictionaries(st.sampled_from("xyz"), NAMES, min_size=2)] * 2)
def test_an_extended_numbering_holds_the_old_one_and_every_new_name(before, own):
    numbers = numbers_by_name(extended(before, own))
    assert numbers.items() >= numbers_by_name(before).items()
    assert numbers.keys() >= numbers_by_name(own).keys()
    assert len(set(numbers.values())) == len(numbers)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("json", '[{"name": "a"}, {"name": null}]'),
        ("json", '[{"name": "a"}, {"name": " "}]'),
        ("json", '[{"name": "a"}, {"name": ["b"]}]'),
        ("yaml", "- name: a\n- name:\n  door: 1"),
        ("yaml", "- name: a\n- name: null"),
    ],
)
def test_a_mission_without_a_name_is_refused(tmp_path, suffix, text):
    (file := tmp_path / f"missions.{suffix}").write_text(text)
    with pytest.raises(ts.SetupError, match="the name of mission 2 is"):
        with_doors(file)
