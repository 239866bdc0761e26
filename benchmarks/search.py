"""One simulation of a guided search in Connect Four, against this project at an earlier commit.

Each version runs the functions below in a process of its own, and so by the public names alone.
"""

import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pyspiel
import torch

import torchspecs as ts
from benchmarks.harness import Result
from benchmarks.peer_process import ROOT, peer_process

EARLIER = "735d941"
SIMULATIONS, ROUNDS = 256, 7
NETWORKS = {"a 64 x 64 MLP": {"network": "mlp", "hidden": (64, 64)}, "the default network": {}}


@cache
def trained(network):
    with tempfile.TemporaryDirectory() as out:
        options = {"num_envs": 16, "steps": 16, "eval_episodes": 1, "progress": False, "seed": 0}
        ts.train("openspiel/connect_four", frames=256, out=out, **options, **NETWORKS[network])
        return ts.load(out)


def seconds_per_simulation(network):
    """Over the first moves of a game, where no simulation reaches its end."""
    policy = trained(network)
    state = pyspiel.load_game("connect_four").new_initial_state()
    moves = (3, 3, 2)
    torch.manual_seed(0)
    start = time.perf_counter()
    for move in moves:
        policy.act(state, simulations=SIMULATIONS)
        state.apply_action(move)
    return (time.perf_counter() - start) / (len(moves) * SIMULATIONS)


def package_file():
    return ts.__file__


def export_package(commit: str, folder: str) -> None:
    command = ["git", "archive", commit, "torchspecs"]
    archive = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        export_package(EARLIER, folder)
        with peer_process(sys.executable) as ours, peer_process(sys.executable, folder) as theirs:
            assert Path(theirs(package_file)).is_relative_to(folder)
            for network in NETWORKS:
                _warm_up, *times = [
                    [call(seconds_per_simulation, network) for call in (ours, theirs)]
                    for _ in range(1 + ROUNDS)
                ]
                medians = (statistics.median(column) * 1e3 for column in zip(*times, strict=True))
                note = "{:.3g} ms vs {:.3g} ms".format(*medians)
                ratios = [earlier / now for now, earlier in times]
                name = f"one simulation of guided search, {network}"
                yield Result(name, f"torchspecs at {EARLIER}", ratios, 4, note)
