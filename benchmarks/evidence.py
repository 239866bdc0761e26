"""Does the mask matter? PPO with it, without it, and with it at sampling only.

Run with `make evidence`. It draws docs/img/evidence.png.
"""

import csv
import logging
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import torchspecs as ts
from torchspecs.policies.base import actors_of
from torchspecs.training import schedule
from torchspecs.training.algorithms import ppo
from torchspecs.training.algorithms.ppo import PPO

TASKS = {
    "gym/Taxi-v4": ("Taxi", "greedy return", 80_000),
    "pettingzoo/connect_four": ("Connect Four", "greedy return against random play", 500_000),
}
VARIANTS = ("masked", "masked at sampling only", "unmasked")
SEEDS = (0, 1, 2)


class Unmasked(ts.MaskedPolicy):
    def forward(self, tensordict):
        for actor in actors_of(self):
            tensordict.set(actor.group.mask_key, torch.ones_like(tensordict[actor.group.mask_key]))
        return super().forward(tensordict)


def train_unmasked(task_id, **options):
    """Train a policy that never sees the mask, so the simulator's own penalty applies.

    The env keeps its mask, so that a random opponent still plays legal moves.
    """
    with patch.object(ppo, "MaskedPolicy", Unmasked):
        return ts.train(task_id, env_kwargs={"on_illegal": "ignore"}, **options)


def update_without_masks(learner, batch, progress, update=PPO.update):
    """The common mistake: actions are sampled under the mask, and scored as if there were none."""
    batch = batch.clone()
    for group, loss in zip(learner.groups, learner.losses, strict=True):
        batch[group.mask_key] = torch.ones_like(batch[group.mask_key])
        with torch.no_grad():
            log_prob = loss.actor_network.get_dist(batch).log_prob(batch[group.key("action")])
        batch[group.key("action_log_prob")] = log_prob
    return update(learner, batch, progress)


def curve(task_id, variant, seed, frames):
    """Frames and greedy returns of one run. Each variant is evaluated as it acts in training."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # PettingZoo logs each illegal move.
    update = update_without_masks if variant == "masked at sampling only" else PPO.update
    train = train_unmasked if variant == "unmasked" else ts.train
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(PPO, "update", update),
        patch.object(schedule, "_TRAINING_PER_EVALUATION", 1e-9),  # Ten points at any cost.
    ):
        train(task_id, seed=seed, frames=frames, eval_episodes=300, out=out)
        rows = csv.DictReader(Path(out, "metrics.csv").read_text().splitlines())
        points = [(row["frames"], row["greedy_return"]) for row in rows if row["greedy_return"]]
    return np.array(points, dtype=float).T


def draw(curves, path):
    """Each line is the mean of the seeds, and its band runs from the worst to the best."""
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    for axes, (task_id, (title, label, frames)) in zip(
        figure.subplots(1, 2), TASKS.items(), strict=True
    ):
        for variant in VARIANTS:
            runs = [run for key, run in curves.items() if key[:2] == (task_id, variant)]
            grid = np.linspace(max(run[0, 0] for run in runs), frames, 60)
            returns = np.array([np.interp(grid, *run) for run in runs])
            axes.plot(grid, returns.mean(0), label=variant)
            axes.fill_between(grid, returns.min(0), returns.max(0), alpha=0.2)
            print(f"{title}, {variant}: {', '.join(f'{run[1, -1]:.2f}' for run in runs)}")
        axes.set(title=title, xlabel="frames", ylabel=label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path)


def main():
    runs = list(product(TASKS, VARIANTS, SEEDS))
    with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as pool:
        pending = {run: pool.submit(curve, *run, TASKS[run[0]][2]) for run in runs}
        draw({run: job.result() for run, job in pending.items()}, "docs/img/evidence.png")


if __name__ == "__main__":
    main()
