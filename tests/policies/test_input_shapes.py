"""A net that fails on an observation of the wrong size says which one it is."""

import pytest
import torch
from gymnasium import spaces
from torchrl.data import Unbounded
from torchrl.envs import TicTacToeEnv

import torchspecs as ts
from tests.observations.cameras import Noise


def test_an_observation_that_does_not_match_its_spec_is_named():
    env = TicTacToeEnv()
    env.observation_spec = env.observation_spec.clone().set("board", Unbounded((2, 3)))
    with pytest.raises(ts.SpecError, match=r"'board' has shape \[3, 3\].* spec says \[2, 3\]"):
        env.rollout(1, ts.MaskedPolicy(env))


class Pooled(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows).mean(-2)


@pytest.mark.parametrize("kind", [ts.MaskedPolicy, ts.MaskedQPolicy])
def test_swapped_axes_are_named_and_other_shapes_that_a_net_takes_are_not(kind):
    env = ts.with_mask(Noise(spaces.Box(-1, 1, (20, 3))))
    policy, td = kind(env), env.reset()
    with pytest.raises(ts.SpecError, match=r"'observation' has shape \[3, 20\].*swapped"):
        policy(td.copy().set("observation", td["observation"].T))
    assert "action" in policy(td.copy().set("observation", td["observation"].flatten()))
    assert "action" in kind(env, Pooled(3, 3))(td.copy().set("observation", torch.zeros(50, 3)))
