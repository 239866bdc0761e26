"""Times our code and its baselines alternately, on one thread."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """One ratio per round; above 1 beats the baseline `peer`. `target` is the minimum we want."""

    name: str
    peer: str
    ratios: list[float]
    target: float | None = None
    note: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.ratios)


def seconds_per_call(fn: Callable[[], object], least: float) -> float:
    """The mean time per call, calling `fn` repeatedly for at least `least` seconds."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < least or not calls:
        fn()
        calls += 1
    return elapsed / calls


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def compare(
    name: str,
    ours: Callable[[], object],
    peers: dict[str, Callable[[], object]],
    *,
    target: float | None = None,
    rounds: int = 7,
    least: float = 0.05,
) -> Result:
    """How many times faster `ours` is than the fastest of `peers`."""
    contenders = [ours, *peers.values()]
    for fn in contenders:
        fn()
    times = [[seconds_per_call(fn, least) for fn in contenders] for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    best = min(range(1, len(contenders)), key=medians.__getitem__)
    note = f"{_duration(medians[0])} vs {_duration(medians[best])}"
    ratios = [row[best] / row[0] for row in times]
    return Result(name, list(peers)[best - 1], ratios, target, note)


def compare_speeds(
    name: str,
    ours: Callable[[], float],
    peer: str,
    theirs: Callable[[], float],
    *,
    target: float | None = None,
    rounds: int = 5,
) -> Result:
    """The ratio of two functions that each train, and return their frames per second."""
    speeds = [(ours(), theirs()) for _ in range(rounds)]
    medians = (statistics.median(column) for column in zip(*speeds, strict=True))
    note = "{:,.0f} vs {:,.0f} frames/s".format(*medians)
    return Result(name, peer, [a / b for a, b in speeds], target, note)
