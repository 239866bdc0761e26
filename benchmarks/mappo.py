"""Frames per second on VMAS navigation: `ts.train` against BenchMARL's MAPPO, QMIX and ISAC.

Both have three agents with a shared actor, critics or a mixer of the same width, and the same
batch, minibatch and gradient steps. Ours runs its checks, and with discrete actions its shield;
BenchMARL has no mask. Our QMIX also learns by double DQN on up to three steps. Neither SAC learns
its temperature. Neither clock counts start-up or evaluation. BenchMARL needs an older TorchRL, so
it runs in a process of its own.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import Result, compare_speeds
from benchmarks.peer_process import ROOT, peer_process

PEER_PYTHON = ROOT / ".venvs/benchmarl/bin/python"
AGENTS, ROUNDS = 3, 9
# The name, the algorithm, whether the actions are continuous, and the target.
CASES = (
    ("MAPPO, discrete", "mappo", False, 2.5),
    ("MAPPO, continuous", "mappo", True, 2.5),
    ("QMIX", "qmix", False, 2.5),
    ("SAC", "sac", False, 1),
)
SETTINGS = {
    "64 x 64": {
        "hidden": [64, 64], "num_envs": 200, "steps": 50, "minibatch": 1000, "epochs": 4,
    },
    # BenchMARL's own network and batch. Its 10 envs and 45 epochs would take minutes.
    "256 x 256": {
        "hidden": [256, 256], "num_envs": 60, "steps": 100, "minibatch": 400, "epochs": 4,
    },
}  # fmt: skip
# Off-policy, the minibatch is BenchMARL's own 128 frames, rounded to divide the batch.
OFF_POLICY_MINIBATCH = 125


def _our_speed(algorithm: str, continuous: bool, options: dict) -> float:
    import torchspecs as ts

    own = (
        {"central_critic": True} if algorithm == "mappo" else {"algorithm": algorithm, "warmup": 0}
    )
    with tempfile.TemporaryDirectory() as folder:
        result = ts.train(
            "vmas/navigation",
            frames=options["num_envs"] * options["steps"],
            out=Path(folder) / "run",
            normalize=False,
            eval_episodes=1,
            env_kwargs={"n_agents": AGENTS, "continuous_actions": continuous},
            **own,
            **options,
        )
    return result.frames / result.seconds


def _benchmarl_speed(algorithm: str, continuous: bool, options: dict) -> float:
    from benchmarl.algorithms import IsacConfig, MappoConfig, QmixConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig

    config, task = ExperimentConfig.get_from_yaml(), VmasTask.NAVIGATION.get_from_yaml()
    task.config["n_agents"] = AGENTS
    config.prefer_continuous_actions = continuous
    config.evaluation = config.create_json = False
    config.loggers = []
    batch = options["num_envs"] * options["steps"]
    config.max_n_frames = batch
    config.on_policy_collected_frames_per_batch = batch
    config.on_policy_n_envs_per_worker = options["num_envs"]
    config.on_policy_minibatch_size = options["minibatch"]
    config.on_policy_n_minibatch_iters = options["epochs"]
    config.off_policy_collected_frames_per_batch = config.off_policy_memory_size = batch
    config.off_policy_n_envs_per_worker = options["num_envs"]
    config.off_policy_train_batch_size = options["minibatch"]
    config.off_policy_n_optimizer_steps = options["epochs"] * batch // options["minibatch"]
    learner = {
        "mappo": MappoConfig.get_from_yaml(),
        "qmix": replace(QmixConfig.get_from_yaml(), mixing_embed_dim=options["hidden"][-1]),
        "sac": replace(IsacConfig.get_from_yaml(), fixed_alpha=True),
    }[algorithm]
    model = MlpConfig(options["hidden"], torch.nn.Linear, torch.nn.Tanh)
    with tempfile.TemporaryDirectory() as config.save_folder:
        experiment = Experiment(task, learner, model, 0, config)
        experiment.run()
    return experiment.total_frames / experiment.total_time


def _options_for(algorithm: str, options: dict) -> dict:
    return options if algorithm == "mappo" else {**options, "minibatch": OFF_POLICY_MINIBATCH}


def run() -> Iterator[Result]:
    if not PEER_PYTHON.exists():
        print("Skipped BenchMARL. Build its venv: bash .ci/suites/benchmarl.sh --build")
        return
    with peer_process(PEER_PYTHON) as call:
        warm_up = {"hidden": [8], "num_envs": 10, "steps": 10, "minibatch": 50, "epochs": 1}
        for name, algorithm, continuous, target in CASES:
            _our_speed(algorithm, continuous, warm_up)
            call(_benchmarl_speed, algorithm, continuous, warm_up)
            for size, options in SETTINGS.items():
                settings = algorithm, continuous, _options_for(algorithm, options)
                ours = partial(_our_speed, *settings)
                theirs = partial(call, _benchmarl_speed, *settings)
                title = f"{name} on vmas/navigation, {size}"
                yield compare_speeds(title, ours, "BenchMARL", theirs, target=target, rounds=ROUNDS)
