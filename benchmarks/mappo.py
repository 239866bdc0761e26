"""Frames per second on VMAS navigation: `ts.train` against BenchMARL's MAPPO.

Both have three agents with discrete actions, a shared actor and a centralised critic of the same
width, and the same batch, minibatch and epochs. Ours runs its shield and its checks; BenchMARL has
no mask. Neither clock counts start-up or evaluation. BenchMARL needs an older TorchRL, so it runs
in a process of its own.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import Result, compare_speeds
from benchmarks.peer_process import ROOT, peer_process

PEER_PYTHON = ROOT / ".venvs/benchmarl/bin/python"
AGENTS, ROUNDS = 3, 9
SETTINGS = {
    "64 x 64": {
        "hidden": [64, 64], "num_envs": 200, "steps": 50, "minibatch": 1000, "epochs": 4,
    },
    # BenchMARL's own network and batch. Its 10 envs and 45 epochs would take minutes.
    "256 x 256": {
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
            normalize=False,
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


def run() -> Iterator[Result]:
    if not PEER_PYTHON.exists():
        print("Skipped BenchMARL's MAPPO. Build its venv: bash .ci/suites/benchmarl.sh --build")
        return
    with peer_process(PEER_PYTHON) as call:
        warm_up = {"hidden": [8], "num_envs": 10, "steps": 10, "minibatch": 50, "epochs": 1}
        _our_speed(warm_up), call(_benchmarl_speed, warm_up)
        for name, options in SETTINGS.items():
            ours, theirs = partial(_our_speed, options), partial(call, _benchmarl_speed, options)
            title = f"MAPPO on vmas/navigation, {name}"
            yield compare_speeds(title, ours, "BenchMARL", theirs, target=1.5, rounds=ROUNDS)
