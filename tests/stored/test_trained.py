"""Each algorithm's and network's stored sample opens, acts as it did, and trains on."""

import csv
import shutil

import pytest
import torch

import torchspecs as ts
from tests.stored.samples import assert_behaves
from tests.stored.trained import FOLDERS, NOT_EXPORTED, RUNS, open_run

pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.parent.name)


def expected(sample, checkpoint="last"):
    return torch.load(sample / "expected.pt", weights_only=True)[checkpoint]


def rows(run):
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


@pytest.mark.parametrize("checkpoint", ["last", "best"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_acts_as_it_did(folder, name, checkpoint):
    env, policy = open_run(folder / name / "run", name, best=checkpoint == "best")
    assert_behaves(policy, expected(folder / name, checkpoint))
    env.rollout(8, policy, break_when_any_done=False)


@pytest.mark.parametrize("name", RUNS)
def test_a_trained_policy_saved_whole_acts_as_it_did(folder, name):
    policy = torch.load(folder / name / "policy.pt", weights_only=False)
    assert_behaves(policy, expected(folder / name))
    env, _ = open_run(folder / name / "run", name)
    env.rollout(8, policy, break_when_any_done=False)


@pytest.mark.parametrize("name", RUNS)
def test_trained_weights_replace_those_of_a_policy(folder, name):
    _, policy = open_run(folder / name / "run", name)
    for weight in policy.parameters():
        torch.nn.init.zeros_(weight)
    policy.load_state_dict(torch.load(folder / name / "weights.pt", weights_only=True))
    assert_behaves(policy, expected(folder / name))


@pytest.mark.parametrize("name", [name for name in RUNS if name not in NOT_EXPORTED])
def test_an_exported_model_agrees_with_its_run(folder, name):
    _, policy = open_run(folder / name / "run", name)
    model = folder / name / "model.onnx"
    if (folder.parent.name, name) != ("release_2", "joint"):
        ts.verify_onnx(policy, model)
        return
    # That model chooses branch by branch, and so can miss the likeliest combination.
    with pytest.raises(ts.ExportError, match="greedy action differs"):
        ts.verify_onnx(policy, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_its_history_and_its_buffer(folder, name, tmp_path):
    source, _, make_code = RUNS[name]
    run = shutil.copytree(folder / name / "run", tmp_path / "run")
    before = rows(run)
    ts.train(source, out=run, resume=True, frames=40, **make_code())
    *earlier, last = rows(run)
    assert [{column: row[column] for column in before[0]} for row in earlier] == before
    assert last["frames"] == "40"
    had_a_buffer = (folder / name / "run" / "replay.pt").exists()
    assert last.get("replay_frames") == ("40" if had_a_buffer else None)
