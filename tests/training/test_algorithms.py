import csv
import shutil

import pytest
import torch

import torchspecs as ts
from tests.training.tasks import QUICK, Doors
from tests.training.toy_algorithm import ReplayQ
from torchspecs.algorithms.registry import ALGORITHMS
from torchspecs.storage.playback import Playback

TASK = "test/algorithms"
ts.register(TASK, Doors, train_defaults=QUICK)
COMMON_COLUMNS = ["frames", "seconds", "train_return", "greedy_return", "allowed_share"]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    """Under a name that the options know."""
    monkeypatch.setitem(ALGORITHMS, "dqn", ReplayQ)


def metrics(run):
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_new_algorithm_trains_saves_resumes_loads_and_evaluates(tmp_path, workers):
    first = ts.train(
        TASK, algorithm="dqn", frames=448, epochs=20, lr=0.01, workers=workers, out=tmp_path
    )
    assert (first.mean_return, first.illegal_actions) == (1, 0)

    resumed = ts.train(TASK, frames=512, workers=0, out=tmp_path, resume=True)
    rows = metrics(tmp_path)
    assert list(rows[0]) == [*COMMON_COLUMNS, "replay_size"]
    assert [int(row["replay_size"]) for row in rows] == list(range(64, 513, 64))
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    assert checkpoint["options"]["algorithm"] == "dqn"
    assert checkpoint["learner"]["optimizer"]["state"][0]["step"] == 8 * 20

    loaded = ts.load(tmp_path)
    assert (type(loaded), loaded.epsilon) == (ts.MaskedQPolicy, pytest.approx(1 - 448 / 512))
    torch.testing.assert_close(loaded.state_dict(), resumed.policy.state_dict())
    assert Playback(tmp_path, None).evaluate(50, 0).mean_return == 1


def test_ppo_keeps_its_released_columns(tmp_path):
    ts.train(TASK, out=tmp_path)
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    assert (checkpoint["version"], checkpoint["options"]["algorithm"]) == (2, "ppo")
    assert list(metrics(tmp_path)[0]) == [*COMMON_COLUMNS, "entropy"]


def test_a_run_that_names_no_algorithm_is_ppo_and_no_other_resumes_it(tmp_path, request):
    run = shutil.copytree(request.config.rootpath / "tests/data/run_v1", tmp_path / "run")
    assert "algorithm" not in torch.load(run / "checkpoint.pt")["options"]
    with pytest.raises(ts.RunError, match="has the algorithm ppo, so it does not fit dqn"):
        ts.train("gym/Taxi-v4", algorithm="dqn", out=run, resume=True)


def test_a_run_of_an_unknown_algorithm_is_refused(tmp_path):
    ts.train(TASK, out=tmp_path)
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    checkpoint["options"]["algorithm"] = "newer"
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    with pytest.raises(ts.RunError, match=r"algorithm 'newer'.*Upgrade"):
        ts.load(tmp_path)
    with pytest.raises(ts.SetupError, match="Did you mean 'ppo'"):
        ts.train(TASK, algorithm="PPO2", out=tmp_path / "new")
