"""How many workers one learner can feed on: its frames per second over one collector's."""

import time
from collections.abc import Iterator

from benchmarks.harness import Result
from torchspecs.algorithms.ppo import PPO
from torchspecs.tasks.registry import find_task
from torchspecs.torchrl.spec import spec_of, tensor_spec_of
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.models import add_critics, build_policy
from torchspecs.training.network_config import choose_networks
from torchspecs.training.options import Options
from torchspecs.training.worker import Worker


def run() -> Iterator[Result]:
    for task in ("gym/Taxi-v4", "vmas/navigation", "pettingzoo/connect_four"):
        options = Options.of(find_task(task)[1].tuned["ppo"])
        env = EnvConfig.of(task, options).build(options.num_envs, 0)
        networks = choose_networks(tensor_spec_of(env), options, None, None)
        policy = build_policy(spec_of(env), options, None, None, networks)
        add_critics(spec_of(env), policy, options, None)
        learner = PPO(env, policy, options)
        times = []
        collector = Worker(env, policy, None, options.steps)
        collector.restart()
        for _ in range(6):
            start = time.perf_counter()
            batch = collector.collect(None).batch
            collected = time.perf_counter()
            learner.update(batch, 0)
            times.append((collected - start, time.perf_counter() - collected))
        frames, times = batch.numel(), times[1:]
        worker, learning = (
            frames * len(times) / sum(column) for column in zip(*times, strict=True)
        )
        size = sum(value.nbytes for value in batch.values())
        note = (
            f"{size / frames:,.0f} bytes per frame; learner {learning:,.0f} frames per"
            f" second, collector {worker:,.0f}"
        )
        yield Result(f"Learner on {task}", "one collector", [a / b for a, b in times], None, note)
