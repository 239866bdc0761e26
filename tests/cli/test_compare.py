import csv
import math
import statistics
from bisect import bisect_left
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies as st
from PIL import Image

from tests.cli.common import last_json
from tests.docs_code import ROOT
from torchspecs.storage.comparison import Run, _names
from torchspecs.storage.spread import band_of

FORMAT_1 = ROOT / "tests/data/run_v1"


def store(path, returns, *, makespan=None, **options):
    """A run of format 1 with `{frames: greedy return}`; None is a batch with no evaluation."""
    content = torch.load(FORMAT_1 / "checkpoint.pt", weights_only=True)
    rows = [{"frames": n, "seconds": n / 100, "greedy_return": r} for n, r in returns.items()]
    rows[-1] |= {"greedy/makespan": makespan, "makespan": makespan and makespan + 5}
    content["options"] |= options
    content["progress"]["history"] = [{k: v for k, v in r.items() if v is not None} for r in rows]
    Path(path).mkdir(parents=True)
    torch.save(content, Path(path, "checkpoint.pt"))
    with Path(path, "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[-1]))
        writer.writeheader()
        writer.writerows(rows)


def groups(cli, *arguments):
    return {g["name"]: g for g in last_json(cli("compare", *arguments, "--json"))["groups"]}


def test_the_table_has_each_groups_final_values_and_spread(cli):
    store("all/slow/seed-0", {100: 0, 400: 1}, makespan=30, seed=0, lr=0.01)
    store("all/slow/seed-1", {150: 9, 200: 2}, makespan=20, seed=1, lr=0.01)
    store("all/slow/seed-2", {100: 0, 500: 6, 600: None}, seed=2, lr=0.01)
    store("all/fast/seed-0", {100: 7}, seed=0, lr=0.1)
    found = groups(cli, "all", "--out", "a.png")
    assert "seed-2 is unfinished" in cli.err
    assert Image.open("a.png").width > 600
    slow, fast = found["slow (lr=0.01)"], found["fast (lr=0.1)"]
    assert (slow["mean"], slow["frames"], slow["seconds"]) == (3, 400, 4)
    assert slow["standard_deviation"] == pytest.approx(math.sqrt(7))
    assert slow["standard_error"] == pytest.approx(math.sqrt(7 / 3))
    assert (slow["options"], slow["seeds"]) == ({"lr": 0.01}, [0, 1, 2])
    assert (fast["mean"], fast["standard_deviation"]) == (7, None)

    table = [" ".join(line.split()) for line in cli("compare", "all").splitlines()]
    assert table == [
        "group seeds greedy_return std std error frames seconds makespan",
        "fast (lr=0.1) 1 7.000 - - 100 1.0 -",
        "slow (lr=0.01) 3 3.000 2.646 1.528 400 4.0 25.000 +/- 7.071",
    ]
    assert groups(cli, "all", "--metric", "makespan")["slow (lr=0.01)"]["values"] == [30, 20]
    assert "seed-2 has no greedy/makespan" in cli.err
    assert groups(cli, "all", "--metric", "train/makespan")["slow (lr=0.01)"]["mean"] == 30
    assert "Did you mean 'makespan'?" in cli("compare", "all", "--metric", "makspan", status=2)


def test_runs_in_one_folder_split_by_what_differs(cli):
    for number, (seed, size) in enumerate([(0, 5), (0, 9), (1, 9), (1, 5)]):
        store(f"runs/{number}", {100: number}, seed=seed, env_kwargs={"size": size})
    expected = {"size=5": [0, 3], "size=9": [1, 2]}
    for arguments in (["runs"], ["runs/0", "runs/1/checkpoint.pt", "runs/2", "runs/3", "runs"]):
        assert {name: g["values"] for name, g in groups(cli, *arguments).items()} == expected


def test_runs_that_may_differ_in_code_are_not_pooled(cli):
    for path in ("a/x/seed-0", "a/x/seed-1", "b/x/seed-2", "c/one", "c/other"):
        store(path, {100: 1}, seed=int(path[-1]) if "seed" in path else 0)
    found = groups(cli, ".")
    assert [group["seeds"] for group in found.values()] == [[0, 1], [2], [0], [0]]
    assert list(found) == ["x [a/x/seed-0]", "x [b/x/seed-2]", "one", "other"]


def test_a_nan_is_not_hidden_behind_an_earlier_value(cli):
    store("a/0", {100: 1, 200: math.nan}, seed=0)
    store("a/1", {100: 1, 200: 2}, seed=1)
    assert groups(cli, "a", "--out", "a.svg")["a"]["mean"] is None
    assert "nan" in cli("compare", "a")


def test_a_run_of_the_first_release_is_compared(cli):
    with (FORMAT_1 / "metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert groups(cli, str(FORMAT_1))["run_v1"]["mean"] == float(last["greedy_return"])


def test_a_mistake_exits_2(cli):
    assert "absent is not a folder" in cli("compare", "absent", status=2)
    assert "no run in it" in cli("compare", ".", status=2)
    assert ".png" in cli("compare", str(FORMAT_1), "--out", "a.doc", status=2)


def value_at(curve, frames):
    after = bisect_left(curve, frames, key=lambda point: point[0])
    if after == len(curve):
        return curve[-1][1]
    if curve[after][0] == frames:
        return curve[after][1]
    (x0, y0), (x1, y1) = curve[after - 1 : after + 1]
    return y0 + (y1 - y0) * (frames - x0) / (x1 - x0)


# Far from zero, where float32 or a sum of squares would lose the spread.
CURVE = st.dictionaries(st.integers(1, 50), st.floats(1e7, 1e7 + 9), min_size=1, max_size=6)


@given(st.lists(CURVE.map(lambda points: sorted(points.items())), min_size=2, max_size=5))
def test_the_band_equals_a_float64_reference(curves):
    band = band_of(curves)
    start = max(curve[0][0] for curve in curves)
    assert list(band.frames) == sorted({x for curve in curves for x, _ in curve if x >= start})
    assert band.first_end == min(curve[-1][0] for curve in curves)
    for frames, mean, deviation in zip(*band[:3], strict=True):
        values = [value_at(curve, frames) for curve in curves]
        assert mean == pytest.approx(statistics.mean(values), abs=1e-7)
        assert deviation == pytest.approx(statistics.stdev(values), abs=1e-7)


def test_a_long_curve_is_thinned_and_keeps_its_ends():
    band = band_of([[(n, 2.0 * n) for n in range(size)] for size in (1234, 5000)])
    assert len(band.frames) <= 1001
    assert {0, 1233, 4999} <= {*band.frames}
    assert band.mean[-1] == 1233 + 4999


def test_another_env_shows_in_the_name_though_the_algorithm_differs_too():
    def run(name, **settings):
        return [Run(Path(name), 0, {"task": "shop", "algorithm": name, **settings}, [])]

    runs = [run("ppo", lr=1, **{"env_kwargs.jobs": 5}), run("dqn", lr=2, own_rule=True)]
    assert _names(runs) == ["ppo (ppo, jobs=5)", "dqn (dqn, jobs=None, own_rule)"]
