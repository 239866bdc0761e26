"""A turn-based game behind PettingZoo's parallel interface is still played in turns."""

import pettingzoo
import pytest
import torch
from pettingzoo.utils import BaseParallelWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

import torchspecs as ts


class Doubled(BaseParallelWrapper):
    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, {agent: 2 * paid for agent, paid in rewards.items()}, *rest


def _games(game):
    env = ts.with_mask(game)
    assert env.turn_based
    torch.manual_seed(0)
    return env.rollout(40, break_when_any_done=False)


@pytest.mark.parametrize(("wrap", "factor"), [(lambda game: game, 1), (Doubled, 2)])
def test_a_converted_game_plays_as_the_original_and_keeps_its_wrappers(wrap, factor):
    original, other = (pettingzoo.make("aec", "classic/tictactoe-v3") for _ in range(2))
    expected, played = _games(original), _games(wrap(turn_based_aec_to_parallel(other)))
    assert expected["next", "player", "reward"].any()
    assert played["next", "player", "reward"].equal(factor * expected["next", "player", "reward"])
    for key in ("active", "action", "action_mask", "observation"):
        assert played["player", key].equal(expected["player", key])
