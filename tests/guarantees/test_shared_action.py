"""Players who share one action are never trained as one agent, however long each one's turn is."""

import gymnasium as gym
import pytest
from torchrl.envs import RenameTransform, TransformedEnv

import torchspecs as ts

QUICK = {"frames": 32, "steps": 32, "eval_episodes": 1}


class LongTurns(gym.Env):
    """Each of two players makes four moves in a row."""

    observation_space = gym.spaces.Dict(current_player=gym.spaces.Discrete(2))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return {"current_player": 0}, {}

    def step(self, action):
        self.moves += 1
        return {"current_player": self.moves // 4 % 2}, 1.0, self.moves == 16, False, {}


def test_players_who_make_several_moves_in_a_row_are_refused_until_the_name_is_changed(tmp_path):
    with pytest.raises(ts.SetupError, match=r"'current_player' goes back and forth"):
        ts.train(LongTurns(), out=tmp_path / "refused", **QUICK)
    env = TransformedEnv(ts.with_mask(LongTurns()), RenameTransform(["current_player"], ["phase"]))
    assert ts.train(env, out=tmp_path / "renamed", **QUICK).mean_return == 16
