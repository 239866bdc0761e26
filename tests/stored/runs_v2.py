"""Small run folders of format 2, and the outputs that each must keep giving.

`python -m tests.stored.runs_v2 FOLDER` wrote them. Never rewrite a released set.
"""

import sys
from functools import partial
from pathlib import Path

import torch

import torchspecs as ts
from tests.networks.shaped_envs import Noise, box, flags
from tests.stored.samples import TINY, behaviour, nested
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.policies.base import actor_of

FOLDER = Path(__file__).parent.parent / "data" / "run_v2"
NAVIGATION = {"env_kwargs": {"n_agents": 2, "max_steps": 5}}
TABLES = partial(Noise, {"at": 6, "jobs": box(6, 2), "due": box(6), "clock": box(1)}, [7, 2])
BOARD = partial(Noise, {"board": flags(2, 4, 5), "clock": box(1)}, [21, 5, 2])
RUNS = {
    "ppo": ("gym/CartPole-v1", {"entropy": (0.1, 0.0), "target_kl": 0.5}),
    "dqn": ("gym/CartPole-v1", {"recurrent": "gru"}),
    "qmix": ("vmas/navigation", {**NAVIGATION, "share_params": False}),
    "sac": ("gym/FrozenLake-v1", {}),
    "candidates": (TABLES, {"algorithm": "ppo", "hidden": (8, 4)}),
    "pool": ("openspiel/kuhn_poker", {"algorithm": "ppo", "opponent": "pool"}),
    "grid": (BOARD, {"algorithm": "ppo", "hidden": (8, 4)}),
}


def values(policy, stored):
    actor = actor_of(policy)
    with torch.no_grad():
        return actor.critic(actor, as_batch(nested(stored["states"], **stored["layout"])))


def write(folder):
    """Add the runs that the folder lacks."""
    file = folder / "expected.pt"
    expected = torch.load(file, weights_only=True) if file.exists() else {}
    for name, (task, options) in RUNS.items():
        if (run := folder / name).exists():
            continue
        ts.train(task, num_envs=2, out=run, **{"algorithm": name, **TINY, **options})
        (run / "curve.png").unlink()
        for best in (False, True):
            policy = ts.load(run, best=best)
            expected[name, best] = stored = behaviour(ts.load_env(run, env=task), policy)
            stored["values"] = values(policy, stored)
    torch.save(expected, file)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
