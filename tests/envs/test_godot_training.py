"""From a game on the Godot protocol to a model that the plugin can run."""

import socket

import numpy as np
import onnxruntime
import pytest
import torch

import torchspecs as ts
from tests.godot_game import SPACES, Controller, Game, plugin_actions

SETTINGS = {"steps": 16, "lr": 5e-3, "gamma": 0.5, "eval_episodes": 64}


def new_game(space, tamper=None):
    return Game([Controller(space, seed=seed) for seed in range(32)], tamper)


def act_as_the_plugin_does(session, agent):
    """Feed every key of get_obs(), and walk the output in the order of get_action_space()."""
    feed = {key: np.array([value], np.float32) for key, value in agent.get_obs().items()}
    output, _ = session.run(["output", "state_outs"], {**feed, "state_ins": np.ones(1, np.float32)})
    agent.set_action(plugin_actions(output[0].tolist(), agent.get_action_space(), start=0))


@pytest.mark.slow
@pytest.mark.parametrize("space", SPACES)
def test_a_space_trains_over_the_protocol_and_exports_to_every_target(space, tmp_path):
    game = new_game(space)
    env = ts.GodotEnv(port=game.start())
    result = ts.train(env, frames=30_000, target_return=3.7, out=tmp_path / "run", **SETTINGS)
    env.close()
    assert result.mean_return >= 3.7
    assert result.illegal_actions == sum(agent.illegal for agent in game.agents) == 0

    policy = ts.load(tmp_path / "run")
    for target in ("generic", "unity", "godot"):
        ts.export_onnx(policy, tmp_path / f"{target}.onnx", target=target)
        ts.verify_onnx(result.policy, tmp_path / f"{target}.onnx")

    session, agent = (
        onnxruntime.InferenceSession(tmp_path / "godot.onnx"),
        Controller(space, seed=99),
    )
    for _ in range(400):
        act_as_the_plugin_does(session, agent)
    assert agent.illegal == 0
    assert agent.reward / 100 > 3.5


@pytest.mark.slow
def test_without_the_mask_the_same_training_falls_short(tmp_path):
    def unmasked(game, reply):
        for entries in reply.get("obs", []) + reply.get("observation_space", []):
            del entries["action_mask"]

    game = new_game("10+5", unmasked)
    result = ts.train(ts.GodotEnv(port=game.start()), frames=6_000, out=tmp_path, **SETTINGS)
    assert result.mean_return < 2.5
    assert all(agent.illegal for agent in game.agents)


def test_a_game_that_drops_during_training_leaves_its_checkpoint(tmp_path):
    def drop(game, reply):
        if len(game.received) > 30:
            game.socket.shutdown(socket.SHUT_RDWR)

    def train(tamper, **options):
        env = ts.GodotEnv(port=new_game("2+2c", tamper).start())
        return ts.train(env, steps=8, eval_episodes=1, out=tmp_path, **options)

    with pytest.raises(ts.SimulatorError, match="closed the connection"):
        train(drop)
    kept = ts.load(tmp_path).state_dict()
    resumed = train(None, resume=True, frames=1)
    assert resumed.frames >= 8 * 32
    torch.testing.assert_close(resumed.policy.state_dict(), kept)


def test_a_game_that_restarts_its_only_agent_is_not_reset_for_each_episode(tmp_path):
    game = Game([Controller(seed=0)])
    env = ts.GodotEnv(port=game.start())
    ts.train(env, frames=64, steps=64, eval_episodes=1, out=tmp_path)
    env.close()
    # To read the spaces, to train and to evaluate.
    assert sum(message["type"] == "reset" for message in game.received) == 3


class Counted(Controller):
    """Its episodes pay 1 per step, so a return tells whose episode it was."""

    def set_action(self, action):
        super().set_action(action)
        self.reward = 1.0


@pytest.mark.parametrize(("episodes", "mean"), [(1, 7), (2, 4.5), (3, 4), (4, 3.5), (7, 3)])
def test_with_several_policies_the_first_episodes_to_begin_are_those_reported(episodes, mean):
    agents = [Counted(length=length) for length in (7, 2, 3)]
    agents[0].policy_name = "pilot"
    env = ts.with_mask(ts.GodotEnv(port=Game(agents).start()))
    result = ts.evaluate(ts.MaskedPolicy(env), env, episodes=episodes)
    env.close()
    assert (result.episodes, result.mean_return) == (episodes, mean)
    assert result.frames <= 8


def test_a_run_is_not_resumed_on_actions_in_another_order(tmp_path, monkeypatch):
    def game(*names):
        monkeypatch.setitem(SPACES, "two", dict.fromkeys(names, (3, "discrete")))
        return ts.GodotEnv(port=Game([Controller("two")]).start())

    options = {"frames": 8, "steps": 8, "eval_episodes": 1, "out": tmp_path}
    policy = ts.train(game("walk", "aim"), **options).policy
    order = r"order \['walk', 'aim'\], and the env's in the order \['aim', 'walk'\]"
    with pytest.raises(ts.RunError, match=order):
        ts.train(game("aim", "walk"), resume=True, **options)
    with pytest.raises(ts.SetupError, match=order):
        ts.evaluate(policy, game("aim", "walk"))
