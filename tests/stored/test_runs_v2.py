"""Run folders of format 2 still open, with their statistics, critics and replay buffers."""

import shutil

import pytest
import torch

import torchspecs as ts
from tests.stored.runs_v2 import FOLDER, RUNS, values
from tests.stored.samples import assert_behaves
from torchspecs.storage.folder import RunFolder

pytestmark = pytest.mark.parametrize("name", RUNS)


@pytest.mark.parametrize("best", [False, True])
def test_its_policy_and_its_critic_give_what_they_gave(name, best):
    stored = torch.load(FOLDER / "expected.pt", weights_only=True)[name, best]
    policy = ts.load(FOLDER / name, best=best)
    assert_behaves(policy, stored)
    torch.testing.assert_close(values(policy, stored), stored["values"])


def test_it_resumes_with_its_history_and_its_buffer(name, tmp_path):
    run = shutil.copytree(FOLDER / name, tmp_path / "run")
    before = RunFolder(run).history()
    ts.train(RUNS[name][0], out=run, resume=True, frames=40)
    *earlier, last = RunFolder(run).history()
    assert earlier == before
    assert last.get("replay_frames") == (40 if name in ("dqn", "qmix", "sac") else None)
    copies = (RunFolder(run).read()["pool"] or {}).get("copies", [])
    assert len(copies) == (5 if name == "pool" else 0)
