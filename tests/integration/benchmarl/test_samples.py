"""Experiment folders that a released torchspecs wrote."""

import shutil
import sys

import pytest
import torch

from tests.integration.benchmarl import samples
from tests.stored.samples import SETS
from torchspecs.benchmarl import MaskedExperiment

STORED = [run for folder in SETS for run in sorted((folder / "benchmarl").iterdir())]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they hold Python 3.11's bytecode")
@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def test_a_stored_experiment_plays_as_it_did_and_trains_on(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(folder, tmp_path / folder.name)
    checkpoint = run / "checkpoints" / "checkpoint_8.pt"
    experiment = MaskedExperiment.reload_from_file(checkpoint, {"max_n_frames": 16})
    stored = torch.load(run / "episode.pt", weights_only=True)
    torch.testing.assert_close(samples.greedy_episode(experiment), stored)
    experiment.run()
    assert experiment.total_frames == 16
