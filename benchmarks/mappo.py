"""Frames per second on VMAS navigation: `ts.train` against BenchMARL's MAPPO.

Both have three agents with discrete actions, a shared actor and a centralised critic of the same
width, and the same batch, minibatch and epochs. Ours runs its shield and its checks; BenchMARL has
no mask. Neither clock counts start-up or evaluation. BenchMARL needs an older TorchRL, so it runs
in a process of its own, which waits while ours runs.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.harness import Result

ROOT = Path(__file__).parent.parent
PEER_PYTHON = ROOT / ".venvs/benchmarl/bin/python"
AGENTS, ROUNDS = 3, 5
SETTINGS = {
    "our network and batch": {
        "hidden": [64, 64], "num_envs": 200, "steps": 50, "minibatch": 1000, "epochs": 4,
    },
    # Its own 10 envs and 45 epochs would take minutes.
    "BenchMARL's network and batch": {
        "hidden": [256, 256], "num_envs": 60, "steps": 100, "minibatch": 400, "epochs": 4,
    },
}  # fmt: skip


def _our_speed(options: dict) -> float:
    import torchspecs as ts

    with tempfile.TemporaryDirectory() as folder:
        result = ts.train(
            "vmas/navigation",
            frames=options["num_envs"] * options["steps"],
            out=Path(folder) / "run",
            central_critic=True,
            eval_episodes=1,
            env_kwargs={"n_agents": AGENTS},
            **options,
        )
    return result.frames / result.seconds


def _benchmarl_speed(options: dict) -> float:
    from benchmarl.algorithms import MappoConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig

    config, task = ExperimentConfig.get_from_yaml(), VmasTask.NAVIGATION.get_from_yaml()
    task.config["n_agents"] = AGENTS
    config.prefer_continuous_actions = config.evaluation = config.create_json = False
    config.loggers = []
    batch = options["num_envs"] * options["steps"]
    config.max_n_frames = config.on_policy_collected_frames_per_batch = batch
    config.on_policy_n_envs_per_worker = options["num_envs"]
    config.on_policy_minibatch_size = options["minibatch"]
    config.on_policy_n_minibatch_iters = options["epochs"]
    model = MlpConfig(options["hidden"], torch.nn.Linear, torch.nn.Tanh)
    with tempfile.TemporaryDirectory() as config.save_folder:
        experiment = Experiment(task, MappoConfig.get_from_yaml(), model, 0, config)
        experiment.run()
    return experiment.total_frames / experiment.total_time


def _serve() -> None:
    """Answer each line of options with BenchMARL's frames per second."""
    answers = sys.stdout
    with redirect_stdout(sys.stderr):
        for line in sys.stdin:
            print(_benchmarl_speed(json.loads(line)), file=answers, flush=True)


def run() -> Iterator[Result]:
    if not PEER_PYTHON.exists():
        print("Skipped BenchMARL's MAPPO. Build its venv: bash .ci/suites/benchmarl.sh --build")
        return
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [PEER_PYTHON, "-m", "benchmarks.mappo", "--serve"],
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as peer,
    ):

        def their_speed(options: dict) -> float:
            print(json.dumps(options), file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"BenchMARL failed:\n{log.read()}")
            return float(answer)

        warm_up = {"hidden": [8], "num_envs": 10, "steps": 10, "minibatch": 50, "epochs": 1}
        _our_speed(warm_up), their_speed(warm_up)
        for name, options in SETTINGS.items():
            rounds = [(_our_speed(options), their_speed(options)) for _ in range(ROUNDS)]
            ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
            yield Result(
                f"PPO on vmas/navigation, {name}",
                "BenchMARL MAPPO",
                [a / b for a, b in rounds],
                target=1.5,
                note=f"{ours:,.0f} frames/s vs {theirs:,.0f} frames/s",
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["--serve"]:
        _serve()
    else:
        for result in run():
            print(f"{result.name}: {result.median:.2f}x ({result.note})")
