"""What a run costs besides training, and what a busy core does to it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch

import torchspecs as ts
from benchmarks.cheap_envs import Flat, Slow
from benchmarks.equal_settings import our_speed
from benchmarks.harness import Result, compare_speeds

SECONDS = 60
SELF_PLAY = {"num_envs": 128, "steps": 48, "minibatch": 512, "epochs": 3, "hidden": [128, 128]}


RUNS = {
    "1 env": ("benchmark/flat", {"num_envs": 1, "steps": 2048}),
    "16 envs with a 1 ms step": ("benchmark/slow", {}),
    "Taxi, with a target that is never met": ("gym/Taxi-v4", {"target_return": 9}),
    "vmas/navigation": ("vmas/navigation", {}),
    "Connect Four": ("pettingzoo/connect_four", {**SELF_PLAY, "network": "mlp"}),
}


def timed(task, **options):
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        return ts.train(task, out=out, **options), time.perf_counter() - start


def one_minute_runs() -> Iterator[Result]:
    ts.register("benchmark/flat", Flat)
    ts.register("benchmark/slow", Slow)
    for name, (task, options) in RUNS.items():
        frames = 2_000
        for seconds in (SECONDS / 12, 0.9 * SECONDS):  # Two trials find how many frames fit.
            trial, _ = timed(task, frames=frames, eval_episodes=1, **options)
            frames = round(seconds * trial.frames / trial.seconds)
        result, wall = timed(task, frames=frames, **options)
        note = f"{result.seconds:.1f} s of {wall:.1f} s; {result.episodes} episodes at the end"
        yield Result(
            f"Training's share, {name}", "The whole call", [result.seconds / wall], 0.85, note
        )


def busy_cores() -> Result:
    """The caller has torch on every core, as it is by default, and all cores but one are busy."""
    cores, before = len(os.sched_getaffinity(0)), torch.get_num_threads()
    spinners = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores - 1)
    ]
    try:
        torch.set_num_threads(cores)
        default = partial(our_speed, Flat, 256, 32, 2048)
        name = "Default threads, other cores busy"
        return compare_speeds(
            name, default, "threads=1", partial(default, threads=1), target=1 / 1.5
        )
    finally:
        torch.set_num_threads(before)
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def run() -> Iterator[Result]:
    yield from one_minute_runs()
    yield busy_cores()
