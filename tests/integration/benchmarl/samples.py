"""Small BenchMARL experiment folders; see `tests/stored/samples.py`, which this adds to.

`python -m tests.integration.benchmarl.samples FOLDER` writes them into `FOLDER/benchmarl`.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import torch
from benchmarl.models import MlpConfig
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type

import torchspecs as ts
from tests.integration.benchmarl.market import MarketTask, build, not_price
from tests.stored.samples import flat, no_dropoff
from tests.toys import Ring, ring_rule
from tests.vmas_arena import GOALS, Arena, never_rests, set_goals
from torchspecs.benchmarl import masked_task


class Threshold(nn.Module):
    def __init__(self):
        super().__init__()
        self.least = nn.Parameter(torch.tensor(1.0))

    def forward(self, td):
        return td["agents", "observation"] >= self.least


def registered():
    ts.register("stored/ring", Ring, rule=ring_rule)
    return "stored/ring"


def arena():
    ts.register("stored/arena", Arena, rule=never_rests, missions=GOALS, apply=set_goals)
    return masked_task("stored/arena", max_steps=4)


EXPERIMENTS = {
    "market": lambda: {
        "algorithm": "mappo",
        "task": MarketTask(env_mask=True),
        "rule": not_price(2),
        "mask_hook": Threshold(),
    },
    "navigation": lambda: {
        "algorithm": "ippo",
        "task": masked_task("vmas/navigation", n_agents=2, max_steps=4),
    },
    "taxi": lambda: {
        "algorithm": "ippo",
        "task": masked_task("gym/Taxi-v4", max_episode_steps=4),
        "mask_hook": no_dropoff,
    },
    "tictactoe": lambda: {"algorithm": "ippo", "task": "pettingzoo/tictactoe"},
    "registered": lambda: {"algorithm": "iql", "task": registered()},
    "arena": lambda: {"algorithm": "qmix", "task": arena()},
    "masac": lambda: {"algorithm": "masac", "task": MarketTask(env_mask=True)},
}
SETTINGS = {
    "checkpoint_at_end": True,
    "max_n_frames": 8,
    "evaluation": False,
    "off_policy_memory_size": 16,
    "off_policy_init_random_frames": 0,
    **{f"{kind}_policy_collected_frames_per_batch": 8 for kind in ("on", "off")},
    **{f"{kind}_policy_n_envs_per_worker": 2 for kind in ("on", "off")},
    "on_policy_minibatch_size": 8,
    "exclude_buffer_from_checkpoint": True,
}


def greedy_episode(experiment):
    experiment.test_env.set_seed(0)
    torch.manual_seed(0)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return flat(experiment.test_env.rollout(4, experiment.policy))


def write(folder):
    for name, arguments in EXPERIMENTS.items():
        target = (folder / "benchmarl" / name).resolve()
        (target / "checkpoints").mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            model = MlpConfig(num_cells=[2], layer_class=nn.Linear, activation_class=nn.Tanh)
            experiment = build(".", model=model, config=SETTINGS, **arguments())
            experiment.close = lambda: None
            experiment.run()
            episode = greedy_episode(experiment)
            for file in ("config.pkl", "checkpoints/checkpoint_8.pt"):
                (target / file).write_bytes((experiment.folder_name / file).read_bytes())
        torch.save(episode, target / "episode.pt")


if __name__ == "__main__":
    from tests.integration.benchmarl import samples  # Pickles must not name __main__.

    samples.write(Path(sys.argv[1]))
