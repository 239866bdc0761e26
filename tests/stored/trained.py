"""A trained sample of each algorithm and network, in every form that a user can store it.

`python -m tests.stored.trained FOLDER` adds them to a set of `tests/stored/samples.py`. Each has a
run folder, the policy saved whole, its state dict, an exported model and the outputs to give.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import torchspecs as ts
from tests.envs.smac_toys import Lite
from tests.networks.shaped_envs import Noise, NoisyTeam, box, flags
from tests.stored.samples import (
    MISSIONS,
    SETS,
    TINY,
    Camera,
    behaviour,
    near_observation,
    unequal_pairs,
)
from tests.toys import Bandit, Ring

FOLDERS = [folder / "trained" for folder in SETS if (folder / "trained").exists()]


class TeamWithState(NoisyTeam):
    state_space = box(3)

    def state(self):
        return np.full(3, self.own["unit_0"].steps, np.float32)


class LearnedFilter(nn.Linear):
    def forward(self, td):
        scores = super().forward(td["observation"])
        return scores >= scores.mean(-1, keepdim=True)


def unequal_table(td):
    return ~torch.eye(3, dtype=torch.bool)


def own_modules():
    return {"net": nn.Linear(1, 4), "critic": nn.Linear(1, 1), "mask_hook": LearnedFilter(1, 4)}


VECTOR = partial(Noise, box(3), 4)
TABLES = partial(Noise, {"at": 6, "jobs": box(6, 2), "clock": box(1)}, 7)
BOARD = partial(Noise, flags(2, 4, 5), 21)
PAIRS = partial(Bandit, spaces.MultiDiscrete([3, 3]), length=5)
STEERING = partial(Bandit, spaces.Box(-1, 1, (2,)), length=5)
EQUAL_TEAM = partial(TeamWithState, {"unit_0": (box(2), 3), "unit_1": (box(2), 3)})
UNEQUAL_TEAM = partial(NoisyTeam, {"unit_0": (box(2), 3), "unit_1": (box(2), 4)})
NAVIGATION = {"env_kwargs": {"n_agents": 2, "max_steps": 5}}
SHAPED = {"hidden": (4, 4)}

# What each sample trains on, its options, and the code that opening it needs again.
RUNS = {
    "ppo": (VECTOR, {}, dict),
    "dqn": (VECTOR, {"algorithm": "dqn"}, dict),
    "sac": (VECTOR, {"algorithm": "sac"}, dict),
    "ppo_candidates": (TABLES, {"network": "candidates", **SHAPED}, dict),
    "dqn_candidates": (TABLES, {"algorithm": "dqn", "network": "candidates", **SHAPED}, dict),
    "ppo_grid": (BOARD, {"network": "grid", **SHAPED}, dict),
    "sac_grid": (BOARD, {"algorithm": "sac", "network": "grid", **SHAPED}, dict),
    "ppo_lstm": (VECTOR, {"recurrent": "lstm"}, dict),
    "dqn_gru": (VECTOR, {"algorithm": "dqn", "recurrent": "gru"}, dict),
    "frame_stack": (Camera, {"cnn_keys": ["pixels"], "screen_size": 4, "frame_stack": 2}, dict),
    "vector_stack": (VECTOR, {"mlp_keys": ["state"], "vector_stack": 2}, dict),
    "own_modules": (partial(Ring, None), {}, own_modules),
    "named_mask": (partial(Ring, "method"), {"mask": "action_masks"}, dict),
    "bounds": (STEERING, {}, lambda: {"rule": ts.Bounds(near_observation)}),
    "joint": (PAIRS, {}, lambda: {"rule": ts.Joint(unequal_table)}),
    "dependent": (PAIRS, {}, lambda: {"mask_hook": ts.Dependent(unequal_pairs)}),
    "iql": (Lite, {"algorithm": "iql"}, dict),
    "vdn": (Lite, {"algorithm": "vdn"}, dict),
    "qmix": (Lite, {"algorithm": "qmix"}, dict),
    "mappo": (Lite, {"central_critic": True}, dict),
    "qmix_zoo_state": (EQUAL_TEAM, {"algorithm": "qmix"}, dict),
    "mappo_zoo_state": (EQUAL_TEAM, {"central_critic": True}, dict),
    "qmix_unequal_team": (UNEQUAL_TEAM, {"algorithm": "qmix"}, dict),
    "mappo_unequal_team": (UNEQUAL_TEAM, {"central_critic": True}, dict),
    "unshared_missions": (
        "vmas/navigation",
        {**NAVIGATION, "share_params": False, "missions": MISSIONS},
        dict,
    ),
    "pool": ("openspiel/kuhn_poker", {"opponent": "pool"}, dict),
}
# One model holds one group, and these have two.
NOT_EXPORTED = ("qmix_unequal_team", "mappo_unequal_team")


def open_run(folder, name, best=False):
    source, _, make_code = RUNS[name]
    code = make_code()
    env = ts.load_env(folder, env=source, rule=code.pop("rule", None))
    return env, ts.load(folder, best=best, **code)


def write(folder):
    torch.manual_seed(0)
    for name, (source, options, make_code) in RUNS.items():
        sample = folder / "trained" / name
        run = sample / "run"
        ts.train(source, num_envs=2, out=run, **{**TINY, **options, **make_code()})
        (run / "curve.png").unlink()
        env, policy = open_run(run, name)
        torch.save(policy, sample / "policy.pt")
        torch.save(policy.state_dict(), sample / "weights.pt")
        if name not in NOT_EXPORTED:
            agent_axis = name == "unshared_missions"
            ts.export_onnx(policy, sample / "model.onnx", agent_axis=agent_axis)
        expected = {"last": behaviour(env, policy)}
        expected["best"] = behaviour(*open_run(run, name, best=True))
        torch.save(expected, sample / "expected.pt")


if __name__ == "__main__":
    from tests.stored import trained  # Pickles must name this module, not __main__.

    trained.write(Path(sys.argv[1]))
