import statistics
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image

import torchspecs as ts
from tests.cli.common import SHOP, TINY, last_json
from tests.training import mission_tasks
from torchspecs.cli import seeds as command, values
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.seeds import finished_result

TRAIN = ["train", SHOP, *TINY, "--eval-episodes", "4"]


def options(seed):
    return RunFolder(f"out/seed-{seed}").read()["options"]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_each_seed_is_the_run_that_it_would_be_alone_and_the_summary_has_their_spread(cli):
    summary = last_json(cli(*TRAIN, "--seeds", "4,0,7", "--out", "out", "--json"))
    alone = last_json(cli(*TRAIN, "--seed", "7", "--out", "alone", "--json"))
    assert summary["seeds"] == [options(seed)["seed"] for seed in (4, 0, 7)] == [4, 0, 7]
    assert summary["runs"][2]["mean_return"] == alone["mean_return"]
    torch.testing.assert_close(ts.load("out/seed-7").state_dict(), ts.load("alone").state_dict())

    returns = [run["mean_return"] for run in summary["runs"]]
    assert len(set(returns)) == 3
    assert summary["mean_return"] == pytest.approx(statistics.mean(returns))
    assert summary["standard_deviation"] == pytest.approx(statistics.stdev(returns))
    assert summary["standard_error"] == pytest.approx(statistics.stdev(returns) / 3**0.5)
    assert summary["figures"]["makespan"] == pytest.approx(10 * summary["mean_return"])
    assert Image.open(summary["learning_curve"]).width > 300

    (group,) = last_json(cli("compare", "out", "--metric", "Makespan", "--json"))["groups"]
    assert (group["name"], group["seeds"]) == ("out", [0, 4, 7])
    assert group["mean"] == pytest.approx(summary["makespan"])


def test_a_taken_folder_stops_every_seed_until_it_may_be_overwritten(cli):
    cli(*TRAIN, "--seed", "1", "--gamma", "0.5", "--out", "out/seed-1")
    before = files()
    assert "seed-1 already holds a run" in cli(*TRAIN, "--seeds", "0,1", "--out", "out", status=2)
    assert "is a single run" in cli(*TRAIN, "--seeds", "0,1", "--out", "out/seed-1", status=2)
    assert "add --seeds 1" in cli(*TRAIN, "--out", "out", "--resume", status=2)
    with RunFolder("out/seed-2").claimed():
        assert "another run" in cli(*TRAIN, "--seeds", "0,2", "--out", "out", status=2)
    new = ["--seeds", "5", "--out", "out", "--resume"]
    assert "its own task" in cli("train", "gym/Taxi-v4", *new, status=2)
    assert "its own algorithm" in cli(*TRAIN, *new, "--algorithm", "dqn", status=2)
    assert files() == before

    cli(*TRAIN, "--seed", "0", "--out", "out/seed-0")
    resume = ["train", SHOP, "--seeds", "0,1", "--out", "out", "--resume"]
    assert "differ in 'gamma'" in cli(*resume, status=2)
    lines = cli(*TRAIN, "--seeds", "0,1", "--out", "out", "--overwrite").splitlines()
    assert [line.split()[0] for line in lines[:5]] == ["seed", "0", "1", "mean", "std"]
    assert options(1)["gamma"] == options(0)["gamma"] != 0.5


@pytest.mark.filterwarnings("error:.*does not read")
def test_resuming_starts_the_missing_seeds_with_the_options_of_the_others(cli, monkeypatch):
    def stop(now):
        raise KeyboardInterrupt

    first = ["--seeds", "0,1", "--out", "out", "--gamma", "0.5", "--env-arg", "scale=2"]
    with monkeypatch.context() as patch:
        patch.setattr(command, "train", partial(ts.train, callback=stop))
        assert "saved in out/seed-0" in cli(*TRAIN, *first, status=130)
    more = ["--seeds", "0,1", "--out", "out", "--resume", "--frames", "32", "--json"]
    assert [run["frames"] for run in last_json(cli("train", SHOP, *more))["runs"]] == [32, 32]
    assert options(1) == options(0) | {"seed": 1}
    assert (options(1)["gamma"], options(1)["env_kwargs"]) == (0.5, {"scale": 2})


def test_a_seed_that_joins_later_starts_from_the_same_run(cli):
    cli(*TRAIN, "--out", "base", "--seed", "7")
    cli(*TRAIN, "--seeds", "0", "--out", "out", "--init", "base", "--lr", "1e-12")
    cli("train", SHOP, "--seeds", "0,1", "--out", "out", "--resume")
    base, joined = (next(ts.load(run).parameters()) for run in ("base", "out/seed-1"))
    torch.testing.assert_close(joined, base)


def test_resuming_leaves_a_seed_that_met_its_target_as_it_is(cli):
    flags = ["--frames", "999", "--target-return", "-1", "--out", "out", "--json"]
    (first,) = last_json(cli(*TRAIN, *flags, "--seeds", "0"))["runs"]
    before = Path("out/seed-0/checkpoint.pt").read_bytes()
    again, new = last_json(cli(*TRAIN, *flags, "--seeds", "0,1", "--resume"))["runs"]
    assert Path("out/seed-0/checkpoint.pt").read_bytes() == before
    assert again == {key: first[key] for key in again}
    assert again["return_by_group"] == {"agent": first["mean_return"]}
    assert "Give one, such as out/seed-0" in cli("eval", "out", status=2)
    assert again["makespan"] != new["makespan"]
    assert again["frames"] == new["frames"] == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "0,x"], "as in 0,1,2"),
        (["--seeds", "3-1"], "as in 0,1,2"),
        (["--seeds", "0,0"], "seed 0 twice"),
        (["--seeds", "0-99999999999"], "at most 1,000"),
        (["--seeds", "0,99999999999"], "seed is 99999999999"),
        (["--seeds", "0,1", "--seed", "1"], "both seed and seeds"),
        (["--seeds", "0,1", "--resume"], "--out"),
        (["--seeds", "0,1", "--resume", "--out", "out"], "no run to resume"),
        (["--seeds", "0,1", "--gamma", "2"], "gamma is 2"),
    ],
)
def test_a_mistake_is_refused_before_any_seed_trains(cli, arguments, message):
    assert message in cli(*TRAIN, *arguments, status=2)
    assert not list(Path().glob("*/*"))


@pytest.mark.parametrize("text", ["0,1,2,5", " 0, 1, 2, 5, ", "[0,1,2,5]", "0-2,5"])
def test_seeds_may_be_written_in_several_ways(text):
    assert values.seeds("--seeds", text) == [0, 1, 2, 5]


def test_a_finished_seed_still_gives_its_returns_by_mission(tmp_path):
    mission_tasks.register()
    result = ts.train("test/lock-own", frames=8, steps=8, eval_episodes=24, out=tmp_path)
    stored = finished_result({"task": "test/lock-own", "out": tmp_path, "resume": True})
    assert stored["return_by_mission"] == pytest.approx(result.by_mission)
    assert list(stored["return_by_group"]) == ["agent"]
