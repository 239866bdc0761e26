"""`ts.train` against its own first release, which is taken from the clone's history."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torchspecs as ts
from benchmarks.cheap_envs import Flat
from benchmarks.harness import Result, compare_speeds
from benchmarks.peer_process import ROOT, peer_process

RELEASE = "f2b0e2c"
PEER = f"torchspecs at {RELEASE}"
SELF_PLAY = {"num_envs": 128, "steps": 48, "minibatch": 512, "epochs": 3, "hidden": [128, 128]}
# Envs and steps per batch.
MEMORY_CASES = ((256, 512), (1, 20_000))


def train(task, **options):
    with tempfile.TemporaryDirectory() as out:
        return ts.train(task, eval_episodes=1, out=out, **options)


def self_play_speed():
    mlp = {"network": "mlp"} if hasattr(ts, "GridNet") else {}  # The first release has no other.
    result = train("pettingzoo/connect_four", frames=3 * 128 * 48, **SELF_PLAY, **mlp)
    return result.frames / result.seconds


def bytes_per_frame(num_envs, steps):
    """How far a large batch raises the peak memory of a new process, beyond a tiny batch."""
    ts.register("benchmark/env", Flat)
    peaks = []
    for count in (2, steps):
        train("benchmark/env", num_envs=num_envs, steps=count, frames=1, epochs=1)
        peaks.append(
            int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        )
    return (peaks[1] - peaks[0]) / (num_envs * steps)


def run() -> Iterator[Result]:
    archive = subprocess.run(
        ["git", "archive", RELEASE, "torchspecs"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        print(f"Skipped the first release: this clone does not have the commit {RELEASE}.")
        return
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        with peer_process(sys.executable, old) as call:
            theirs = partial(call, self_play_speed)
            yield compare_speeds(
                "Self-play on Connect Four", self_play_speed, PEER, theirs, target=2
            )
        for case in MEMORY_CASES:
            sizes = []
            for path in (ROOT, old):
                with peer_process(sys.executable, path) as call:
                    sizes.append(call(bytes_per_frame, *case))
            name = "Peak memory per frame, {} x {:,} frames".format(*case)
            yield Result(
                name, PEER, [sizes[1] / sizes[0]], 1, "{:,.0f} vs {:,.0f} bytes".format(*sizes)
            )
