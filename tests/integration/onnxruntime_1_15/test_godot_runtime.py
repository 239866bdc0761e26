"""Every export runs its model, so under this release each is a test that the release can."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.export.models import HYBRID, Model, Watcher, masked_bandit, opinionated
from tests.export.test_hooks import TRACEABLE
from tests.godot_game import SPACES, Controller, Game, plugin_actions

PAIRS = spaces.MultiDiscrete([3, 3])
DIAGONAL = ts.Joint(lambda td: torch.eye(3))
SENSES = spaces.Dict(
    camera=spaces.Box(0, 255, (3, 16, 16), np.uint8), cell=spaces.MultiDiscrete([4, 5])
)
POLICIES = {
    "image": lambda: ts.MaskedPolicy(ts.with_mask(Watcher(SENSES, HYBRID))),
    "category": lambda: ts.MaskedPolicy(ts.make("gym/Taxi-v4")),
    "joint": lambda: ts.MaskedPolicy(masked_bandit(PAIRS), mask_hook=DIAGONAL),
    "joint values": lambda: ts.MaskedQPolicy(masked_bandit(PAIRS), mask_hook=DIAGONAL),
    "hooks": lambda: ts.MaskedPolicy(
        masked_bandit(spaces.Discrete(4)), mask_hook=list(TRACEABLE.values())[2:]
    ),
    "bounds": lambda: ts.MaskedPolicy(
        masked_bandit(HYBRID), mask_hook=ts.Bounds(lambda td: (td["observation"], 1))
    ),
}


def test_the_runtime_is_the_plugins():
    assert onnxruntime.__version__ == "1.15.1"


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("space", SPACES)
def test_the_model_plays_the_game_legally(tmp_path, space, deterministic):
    env = ts.with_mask(ts.GodotEnv(port=Game([Controller(space)]).start()))
    policy = opinionated(ts.MaskedPolicy(env))
    env.close()
    path = ts.export_onnx(policy, tmp_path / "m.onnx", target="godot", deterministic=deterministic)
    model, agent = Model(path), Controller(space, seed=1)
    for _ in range(50):
        seen = {key: torch.tensor([value]).float() for key, value in agent.get_obs().items()}
        output = model(**seen, state_ins=torch.ones(1))["output"][0].tolist()
        agent.set_action(plugin_actions(output, agent.get_action_space(), start=0))
    assert (len(agent.actions), agent.illegal) == (50, 0)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("name", POLICIES)
def test_every_kind_of_policy_loads_and_verifies(tmp_path, name, deterministic):
    policy = opinionated(POLICIES[name](), 0.05)
    path = ts.export_onnx(policy, tmp_path / "m.onnx", target="godot", deterministic=deterministic)
    assert list(Model(path).outputs) == ["output", "state_outs"]
