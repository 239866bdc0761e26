"""Which missions the agents get in an episode, for many envs at once.

An assignment is a number with one digit per agent: the digit picks among the missions still free.
A strategy only chooses digits, so no list of assignments is ever made.
"""

from typing import Literal

import numpy as np

Strategy = Literal["shuffle", "fixed", "cycle"]
# SplitMix64's increment.
_GAP = np.uint64(0x9E3779B97F4A7C15)


def mixed(*numbers: np.ndarray | int) -> np.ndarray:
    """A random uint64 for each combination of `numbers`, which broadcast: chained SplitMix64.

    A draw that follows from (seed, env, episode) alone has no stream to use up. So envs do not
    affect each other, and neither a peek nor a refused reset changes what comes next.
    """
    state: np.ndarray = np.zeros(1, np.uint64)
    for number in numbers:
        state = state + (np.asarray(number, np.uint64).reshape(np.shape(number) or 1) + 1) * _GAP
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        state = state ^ (state >> 31)
    return state


def choose(
    strategy: Strategy,
    keys: np.ndarray,
    turns: np.ndarray,
    agents: int,
    missions: int,
    *,
    repeats: bool,
) -> np.ndarray:
    """`[envs, agents]` indices below `missions`.

    Args:
        strategy: "shuffle" follows `keys`, "cycle" follows `turns`, and "fixed" neither.
        keys: `[envs]` random numbers.
        turns: `[envs]` positions in the cycle.
        agents: How many agents need a mission.
        missions: How many missions are free.
        repeats: Whether agents may share one.
    """
    order = np.arange(agents)
    if strategy == "fixed" or not agents:
        return np.tile(order % max(missions, 1), (len(keys), 1))
    bases = np.full(agents, missions) if repeats else missions - order
    if strategy == "shuffle":
        digits = (mixed(keys[:, None], order) % bases.astype(np.uint64)).astype(np.int64)
    else:
        digits = np.empty((len(turns), agents), np.int64)
        for agent, base in enumerate(bases):
            turns, digits[:, agent] = np.divmod(turns, base)
    return digits if repeats else _without_repeats(digits, missions)


def choose_by_weight(
    keys: np.ndarray, agents: int, weights: np.ndarray, *, repeats: bool
) -> np.ndarray:
    """`choose` for "shuffle", where a mission is drawn in proportion to its weight.

    Without repeats, each draw is among those still free, and the agents get them in random order.
    """
    (possible,) = weights.nonzero()
    count = len(possible)
    if repeats:
        edges = (weights[possible] / weights.max()).cumsum()
        return possible[edges[:-1].searchsorted(_uniform(keys, np.arange(agents)) * edges[-1])]
    # The first to ring among exponential clocks are such draws.
    rings = np.log(-np.log(_uniform(keys, np.arange(count)))) - np.log(weights[possible])
    drawn = np.sort(rings.argpartition(agents - 1)[:, :agents])
    order = mixed(keys[:, None], count + np.arange(agents)).argsort()
    return possible[np.take_along_axis(drawn, order, 1)]


def _uniform(keys: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """`[envs, draws]` numbers strictly between 0 and 1."""
    return ((mixed(keys[:, None], draws) >> 12) + 0.5) / 2**52


def _without_repeats(digits: np.ndarray, missions: int) -> np.ndarray:
    """The first steps of a Fisher-Yates shuffle in every env; `digits` say what each step swaps."""
    rows = np.arange(len(digits))
    free = np.tile(np.arange(missions, dtype=np.int32), (len(digits), 1))
    chosen = np.empty_like(digits)
    for agent, digit in enumerate(digits.T):
        chosen[:, agent] = free[rows, agent + digit]
        free[rows, agent + digit] = free[:, agent]
    return chosen
