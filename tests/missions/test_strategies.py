import math
import tracemalloc

import numpy as np
from hypothesis import given, strategies as st
from scipy.stats import chisquare

from torchspecs.missions.strategies import choose, mixed


def shuffled(envs, agents, missions, repeats=False, episode=0):
    index = np.arange(envs)
    return choose("shuffle", mixed(7, index, episode), index, agents, missions, repeats=repeats)


def test_the_mixer_is_splitmix64():
    assert mixed(np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_pairs_of_successive_assignments_are_uniform():
    pairs = np.hstack([shuffled(30_000, 3, 4, episode=episode) for episode in (0, 1)])
    counts = np.unique(pairs, axis=0, return_counts=True)[1]
    assert len(counts) == 24 * 24
    assert chisquare(counts).pvalue > 0.01


def test_with_repeats_every_assignment_is_as_likely():
    counts = np.unique(shuffled(5_000, 3, 2, repeats=True), axis=0, return_counts=True)[1]
    assert len(counts) == 8
    assert chisquare(counts).pvalue > 0.01


@given(st.integers(1, 4), st.integers(0, 3), st.integers(0, 10**12))
def test_any_stretch_of_a_cycle_holds_each_assignment_once(agents, spare, start):
    turns = start + np.arange(math.perm(agents + spare, agents))
    rows = choose("cycle", turns, turns, agents, agents + spare, repeats=False).tolist()
    assert len(set(map(tuple, rows))) == len(turns)
    assert all(len(set(row)) == agents and max(row) < agents + spare for row in rows)


def test_50_agents_and_1000_missions_take_little_memory():
    tracemalloc.start()
    turn = np.array([10**18])
    rows = [shuffled(1, 50, 1000)[0], choose("cycle", turn, turn, 50, 1000, repeats=False)[0]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(set(row)) for row in rows] == [50, 50]
    assert peak < 50 * 1000
