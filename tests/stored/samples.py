"""Small samples of everything that users store, and the outputs that each must keep giving.

`python -m tests.stored.samples FOLDER` writes a set with the installed torchspecs. Run it once for
a release that changes a format, into a new folder of `tests/data`. Never rewrite an old set.
Pickles refer to the classes and functions of this file by name, so those names must stay.
"""

import json
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import SafeModule

import torchspecs as ts
from tests.toys import Bandit, Ring, ring_rule

SETS = sorted((Path(__file__).parent.parent / "data").glob("release_*"))
TINY = {"frames": 32, "steps": 4, "epochs": 1, "eval_episodes": 2, "hidden": (4,)}
MISSIONS = {
    "north": {"start": [0.0, -0.8], "goal": [0.0, 0.8]},
    "east": {"start": [-0.8, 0.0], "goal": [0.8, 0.0]},
}


class Camera(Bandit):
    def __init__(self):
        super().__init__(spaces.MultiDiscrete([3, 2]), length=5)
        self.observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def _observe(self):
        return self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8)


class LearnedHook(nn.Linear):
    def forward(self, td):
        scores = super().forward(td["observation"])
        return scores >= scores.median(-1, keepdim=True).values


def no_dropoff(td):
    return torch.arange(6) != 5


def not_last(td):
    return torch.arange(4) != 3


def unequal_pairs(td, chosen):
    if chosen:
        return torch.arange(3) != chosen[0].unsqueeze(-1)
    return (torch.arange(3) > 0) | (td["observation"][..., :1] > 0)


def near_observation(td):
    return td["observation"] - 0.1, td["observation"] + 0.1


def pairs(rule=None):
    return ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3]), length=5), rule)


def ring():
    return ts.with_mask(Ring(None), ring_rule)


def camera():
    return ts.select_observations(ts.with_mask(Camera()), cnn_keys=["pixels"], screen_size=4)


def encoder_policy(env):
    encoder = ts.ObservationEncoder(env)
    return ts.MaskedPolicy(env, nn.Sequential(encoder, nn.Linear(encoder.out_features, 5)))


def tensordict_policy(env):
    net = TensorDictModule(nn.Linear(1, 4), ["observation"], ["logits"])
    return TensorDictSequential(ts.MaskHook(env, not_last), ts.MaskedPolicy(env, net))


# Each policy's env, and how a user builds it.
POLICIES = {
    "default": (ring, ts.MaskedPolicy),
    "categories": (partial(ts.make, "gym/FrozenLake-v1"), ts.MaskedPolicy),
    "q_learned_hook": (
        partial(ts.with_mask, Ring(None)),
        lambda env: ts.MaskedQPolicy(env, nn.Linear(1, 4), mask_hook=LearnedHook(1, 4)),
    ),
    "hook_then_policy": (ring, tensordict_policy),
    "lambda_hook": (
        ring,
        lambda env: ts.MaskedPolicy(env, nn.Linear(1, 4), mask_hook=lambda td: [1, 0, 1, 1]),
    ),
    "skirmish": (
        partial(ts.make, "demo/skirmish"),
        lambda env: ts.MaskedPolicy(env, nn.Linear(14, 9)),
    ),
    "renamed_dependent": (
        lambda: ts.select_observations(pairs(ts.Dependent(unequal_pairs)), mlp_keys=["state"]),
        lambda env: ts.MaskedPolicy(env, nn.Linear(2, 6)),
    ),
    "joint_hook": (
        pairs,
        lambda env: ts.MaskedQPolicy(
            env, nn.Linear(2, 6), mask_hook=ts.Joint(lambda td: ~torch.eye(3, dtype=torch.bool))
        ),
    ),
    "bounds_hook": (
        lambda: ts.with_mask(Bandit(spaces.Box(-1, 1, (2,)), length=5)),
        lambda env: ts.MaskedPolicy(env, nn.Linear(2, 4), mask_hook=ts.Bounds(near_observation)),
    ),
    "images": (camera, encoder_policy),
    "groups": (
        partial(ts.make, "vmas/simple_speaker_listener", num_envs=2),
        lambda env: ts.MaskedPolicy(
            env, {"speaker": nn.Linear(3, 27), "listener": nn.Linear(11, 9)}
        ),
    ),
}

# What each run trains on, its options, and the code that opening it needs again.
RUNS = {
    "taxi": ("gym/Taxi-v4", {"num_envs": 2, "hidden": (2,)}, dict),
    "skirmish": ("demo/skirmish", {"num_envs": 2}, dict),
    "tictactoe": ("pettingzoo/tictactoe", {"num_envs": 2}, dict),
    "navigation_gru": (
        "vmas/navigation",
        {
            "num_envs": 2,
            "env_kwargs": {"n_agents": 2, "max_steps": 5},
            "missions": MISSIONS,
            "recurrent": "gru",
            "central_critic": True,
        },
        dict,
    ),
    "cartpole_lstm": (
        "gym/CartPole-v1",
        {"num_envs": 2, "recurrent": "lstm", "mlp_keys": ["state"]},
        dict,
    ),
    "own_code": (
        partial(Ring, None),
        {},
        lambda: {"net": nn.Linear(1, 4), "mask_hook": not_last, "rule": ring_rule},
    ),
}
EXPORTS = {"generic": "skirmish", "unity": "navigation_gru", "godot": "taxi"}
MISSION_FILES = {
    "missions.yaml": "strategy: cycle\nmissions:\n  no: &a {y: 1e-1}\n  1.10: {<<: *a, x: 010}\n",
    "scenarios.json": json.dumps(
        {"version": 1, "scenarios": [{"name": "a", "missions": [3, 4]}, {"missions": {"z": None}}]}
    ),
}


def flat(td):
    return {".".join(np.atleast_1d(key)): value.clone() for key, value in td.items(True, True)}


def nested(tensors, batch_size, agents):
    td = TensorDict({tuple(key.split(".")): value for key, value in tensors.items()}, batch_size)
    for group, shape in agents.items():
        td[group].batch_size = shape
    return td


def greedy_outputs(policy, td):
    names = ("action", "action_mask", "action_log_prob", "action_value", "action_bounds")
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        written = flat(policy(td.clone()))
    return {key: value for key, value in written.items() if set(key.split(".")) & set(names)}


def behaviour(env, policy):
    """Some states of `env`, and what the greedy policy writes for them."""
    env.set_seed(0)
    states = env.rollout(6, break_when_any_done=False).exclude("next", *env.action_keys)
    states.filter_empty_()
    agents = {
        key: list(value.batch_size) for key, value in states.items() if not torch.is_tensor(value)
    }
    layout = {"batch_size": list(states.batch_size), "agents": agents}
    return {"states": flat(states), "layout": layout, "outputs": greedy_outputs(policy, states)}


def assert_behaves(policy, stored):
    found = greedy_outputs(policy, nested(stored["states"], **stored["layout"]))
    torch.testing.assert_close({key: found[key] for key in stored["outputs"]}, stored["outputs"])


def open_run(folder, name):
    source, _, code = RUNS[name]
    code = code()
    env = ts.load_env(folder, env=source() if code else None, rule=code.pop("rule", None))
    return env, ts.load(folder, **code)


def dealt_missions(file):
    env = ts.with_missions(gym.make("CartPole-v1"), file, apply=lambda *_: None, seed=0)
    dealt = []
    for _ in range(4):
        env.reset()
        dealt.append([env.assignment().scenario.name, env.assignment().names, env.assignment()])
    return dealt


def write(folder):
    for kind in ("policies", "runs", "models", "missions"):
        (folder / kind).mkdir(parents=True)
    torch.manual_seed(0)
    expected = {"policies": {}, "runs": {}}
    for name, (make_env, make_policy) in POLICIES.items():
        policy = make_policy(env := make_env())
        torch.save(policy, folder / "policies" / f"{name}.pt")
        torch.save(policy.state_dict(), folder / "policies" / f"{name}.weights.pt")
        expected["policies"][name] = behaviour(env, policy)
    for name, (source, options, code) in RUNS.items():
        run = folder / "runs" / name
        source = source if isinstance(source, str) else source()
        result = ts.train(source, out=run, **{**TINY, **options, **code()})
        (run / "curve.png").unlink()
        expected["runs"][name] = behaviour(*open_run(run, name))
        if name == "navigation_gru":
            torch.save(result, folder / "policies" / "train_result.pt")
    for target, name in EXPORTS.items():
        ts.export_onnx(
            ts.load(folder / "runs" / name), folder / f"models/{target}.onnx", target=target
        )
    for name, text in MISSION_FILES.items():
        (folder / "missions" / name).write_text(text)
    dealt = {name: dealt_missions(folder / "missions" / name) for name in MISSION_FILES}
    (folder / "missions" / "dealt.json").write_text(json.dumps(dealt) + "\n")
    torch.save(expected, folder / "expected.pt")
    write_foreign_actor(folder)


def write_foreign_actor(folder):
    """One of TorchRL's own modules, which holds the action spec of a masked env."""
    spec = pairs(ts.Dependent(unequal_pairs)).full_action_spec
    actor = SafeModule(nn.Identity(), ["observation"], ["action"], spec=spec)
    torch.save(actor, folder / "policies" / "foreign_actor.pt")


if __name__ == "__main__":
    from tests.stored import samples  # Pickles must name this module, not __main__.

    samples.write(Path(sys.argv[1]))
