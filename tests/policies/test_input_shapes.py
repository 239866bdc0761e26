"""A net that fails on an observation of the wrong size says which one it is."""

import pytest
from torchrl.data import Unbounded
from torchrl.envs import TicTacToeEnv

import torchspecs as ts


def test_an_observation_that_does_not_match_its_spec_is_named():
    env = TicTacToeEnv()
    env.observation_spec = env.observation_spec.clone().set("board", Unbounded((2, 3)))
    with pytest.raises(ts.SpecError, match=r"'board' has shape \[3, 3\].* spec says \[2, 3\]"):
        env.rollout(1, ts.MaskedPolicy(env))
