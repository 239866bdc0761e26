import numpy as np
import pytest
import torch
from gymnasium import spaces
from matplotlib.image import imread

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners
from tests.toys import Bandit, Ring, ring_mask
from torchspecs.diagnostics.mask_plot import mask_figure

FORBIDDEN, ALLOWED, NOT_ACTING = 0x4A, 0xBF, 0xFF


def reds(axes):
    """The red of each `[action, step]` cell, which tells the three kinds apart."""
    return np.asarray(axes.images[0].get_array())[..., 0]


def marks(axes):
    return [points.get_offsets().astype(int).tolist() for points in axes.collections]


def test_the_picture_holds_the_first_episodes_masks_and_actions():
    env = ts.with_mask(Ring())
    rollout = env.rollout(12, break_when_any_done=False)
    rollout["action"][2] = 0
    (axes,) = mask_figure(env, rollout).axes
    allowed = np.array([ring_mask(step) for step in range(5)]).T
    assert np.array_equal(reds(axes), np.where(allowed, ALLOWED, FORBIDDEN))
    legal = [[step, int(rollout["action"][step])] for step in (0, 1, 3, 4)]
    assert marks(axes) == [legal, [[2, 0]]]


def test_each_player_has_a_panel_that_is_blank_while_it_waits():
    env = ts.make("pettingzoo/tictactoe", num_envs=2)
    first, second = mask_figure(env, env.rollout(4)).axes
    assert [axes.get_title("left") for axes in (first, second)] == ["player_1", "player_2"]
    assert (reds(second) == NOT_ACTING).all(0).tolist() == [True, False, True, False]
    assert [step for step, _ in marks(second)[0]] == [1, 3]


def test_chess_shows_the_moves_that_were_ever_allowed_under_their_own_numbers():
    env = ts.make("pettingzoo/chess")
    rollout = env.rollout(2)
    white = mask_figure(env, rollout).axes[0]
    assert reds(white).shape == (20, 2)
    assert "20 of 4672" in white.get_title("left")
    ((_, row),) = marks(white)[0]
    assert white.yaxis.get_major_formatter()(row) == str(int(rollout["player", "action"][0, 0]))


def test_a_long_game_shows_each_players_own_turns():
    env = ts.make("pettingzoo/rps", max_cycles=25)
    second = mask_figure(env, env.rollout(50)).axes[1]
    assert reds(second).shape == (3, 25)
    assert [second.xaxis.get_major_formatter()(cell) for cell in (0, 24)] == ["1", "49"]


def test_each_branch_has_a_panel():
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 2]), length=4))
    assert [reds(axes).shape for axes in mask_figure(env, env.rollout(4)).axes] == [(3, 4), (2, 4)]


def test_names_are_drawn_as_text_and_files_are_written_whole(tmp_path):
    env = ts.with_mask(ParallelRunners(lives=(2,), names=[r"$\oops{$"]))
    path = ts.plot_masks(env, env.rollout(3), tmp_path / "new" / "masks.PNG")
    assert imread(path, "png").std() > 0.1
    assert list(path.parent.iterdir()) == [path]


def test_what_cannot_be_drawn_is_an_error_that_says_why(tmp_path):
    env, path = ts.with_mask(Ring()), tmp_path / "masks.png"
    rollout = env.rollout(3)
    for arguments, cause in [
        ((env, rollout, tmp_path / "masks"), r"End the name in \.png"),
        ((env, rollout[0], path), "last axis is time"),
        ((env, torch.zeros(3), path), "a Tensor"),
        ((env, rollout.exclude("action_mask"), path), "has no 'action_mask'"),
        ((env, rollout.exclude("action"), path), "does not fit"),
        ((ts.make("gym/Pendulum-v1"), rollout, path), "does not fit"),
    ]:
        with pytest.raises(ts.SetupError, match=cause):
            ts.plot_masks(*arguments)
    assert not list(tmp_path.iterdir())
