"""Drives the stand-in game with godot-rl's own GodotEnv, and compares ours with it."""

import numpy as np
import pytest
from godot_rl.core.godot_env import GodotEnv as Reference

import torchspecs as ts
from tests.godot_game import SPACES, Controller, Game


def new_game(space):
    return Game([Controller(space, length, seed=length, image=True) for length in (2, 3, 5)])


@pytest.mark.parametrize("space", SPACES)
def test_godot_rl_and_we_send_the_same_messages_and_read_the_same_data(space):
    our_game, their_game = new_game(space), new_game(space)
    raw = ts.GodotEnv(port=our_game.start())
    data = ts.with_mask(raw).rollout(12, break_when_any_done=False)
    assert raw.call("illegal_count") == [0, 0, 0]
    raw.close()

    reference = Reference(port=their_game.start())
    assert ts.ActionSpec.of(reference.action_space) == ts.ActionSpec.of(raw.full_action_spec)
    reference.reset()  # Ours resets once as it connects.
    observations, _ = reference.reset()
    for step in data.unbind(1):
        for key in reference.observation_space:
            theirs = np.array([one[key] for one in observations])
            np.testing.assert_allclose(step[key].numpy().astype(float).ravel(), theirs.ravel())
        actions = [step["action", name].numpy() for name in SPACES[space]]
        observations, rewards, done, _, _ = reference.step(actions)
        np.testing.assert_allclose(step["next", "reward"][:, 0], rewards, rtol=1e-6)
        assert step["next", "done"][:, 0].tolist() == done
    assert reference.call("illegal_count") == [0, 0, 0]
    reference.close()

    for game in (our_game, their_game):
        game.thread.join(5)
    assert repr(our_game.received) == repr(their_game.received)
