"""Continuous actions in the mask plot."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from matplotlib.backends.backend_agg import FigureCanvasAgg
from typer.testing import CliRunner

import torchspecs as ts
from tests.diagnostics.test_mask_plot import ALLOWED, FORBIDDEN, NOT_ACTING
from tests.policies.acting.sims import Sampler
from torchspecs.cli import app
from torchspecs.diagnostics.mask_plot import mask_figure


def reds_at(axes, *points):
    """The red that is drawn at each `(step, value)`, beside the step's mark."""
    canvas = FigureCanvasAgg(axes.figure)
    canvas.draw()
    picture = np.asarray(canvas.buffer_rgba())[::-1]
    pixels = axes.transData.transform([(step + 0.3, value) for step, value in points])
    return [picture[int(y), int(x), 0] for x, y in pixels]


def marks(axes):
    return [points.get_offsets().tolist() for points in axes.collections]


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def test_the_band_is_what_the_rule_and_the_hook_allow_together():
    simulator = Sampler(actions=spaces.Box(-2, 2, (1,)))
    env = ts.with_mask(simulator, ts.Bounds(lambda td: (-simulator.steps / 2, np.inf)))
    hook = ts.Bounds(lambda td: (-np.inf, 1 + simulator.steps / 2))
    rollout = env.rollout(4, ts.MaskedPolicy(env, mask_hook=hook))
    rollout["action"][1] = -1
    (axes,) = mask_figure(env, rollout).axes
    ends = list(enumerate([(0, 1), (-0.5, 1.5), (-1, 2), (-1.5, 2)]))
    for by, colour in ((0.1, ALLOWED), (-0.1, FORBIDDEN)):
        points = [(step, at) for step, (low, high) in ends for at in (low + by, high - by)]
        assert reds_at(axes, *points) == [colour] * 8
    taken = rollout["action"][:, 0].tolist()
    assert marks(axes) == [[[step, taken[step]] for step in (0, 2, 3)], [[1, -1]]]
    with pytest.raises(ts.SetupError, match="has no 'action_bounds'"):
        mask_figure(env, rollout.exclude("action_bounds"))


def test_a_hybrid_action_has_a_panel_per_part_and_an_open_side_runs_off_it():
    low, high = np.float32([-np.inf, 0, -1e10, 3]), np.float32([np.inf, np.inf, 1e10, 3])
    space = spaces.Dict(move=spaces.Discrete(5), aim=spaces.Box(low, high))
    env = ts.with_mask(Sampler(actions=space))
    figure = mask_figure(env, env.rollout(4))
    assert titles(figure) == [
        *("move", "aim[0], no lower or upper bound", "aim[1], no upper bound"),
        *("aim[2], no lower or upper bound", "aim[3]"),
    ]
    half_open, huge, fixed = figure.axes[2:]
    bottom, top = half_open.get_ylim()
    assert reds_at(half_open, (0, bottom / 2), (0, 0.97 * top)) == [FORBIDDEN, ALLOWED]
    assert np.abs(huge.get_ylim()).max() < 10
    assert reds_at(fixed, (0, 3), (0, 3.5)) == [ALLOWED, FORBIDDEN]


def test_each_agent_has_its_own_actions_and_is_blank_while_it_does_not_act():
    env = ts.make("vmas/balance", num_envs=2, continuous_actions=True, n_agents=2)
    rollout = env.rollout(3)
    rollout["agents", "active"] = torch.tensor([[1, 1], [1, 0], [1, 1]]).bool().expand(2, 3, 2)
    figure = mask_figure(env, rollout)
    assert titles(figure) == [f"agent_{n}, action[{at}]" for n in (0, 1) for at in (0, 1)]
    taken = rollout["agents", "action"][0, :, 1, 0].tolist()
    assert marks(figure.axes[2]) == [[[0, taken[0]], [2, taken[2]]], []]
    assert reds_at(figure.axes[2], (0, 0), (0, 1.1), (1, 0)) == [ALLOWED, FORBIDDEN, NOT_ACTING]


def test_of_too_many_dimensions_those_whose_bounds_move_are_kept():
    def last_moves(td):
        return -1, torch.cat([torch.ones(69), td["observation"][:1].abs()])

    env = ts.with_mask(Sampler(actions=spaces.Box(-1, 1, (70,))), ts.Bounds(last_moves))
    figure = mask_figure(env, env.rollout(4))
    assert titles(figure)[-2:] == ["action[62]", "action[69]"]
    assert figure.get_suptitle().startswith("64 of 70")


def test_actions_that_are_no_numbers_are_marked_as_illegal():
    env = ts.with_mask(Sampler(actions=spaces.Box(-1, 1, (1,))))
    rollout = env.rollout(3)
    rollout["action"][:2, 0] = torch.tensor([np.nan, np.inf])
    assert [step for step, _ in marks(mask_figure(env, rollout).axes[0])[1]] == [0, 1]


def test_eval_plots_a_run_with_only_continuous_actions(tmp_path):
    short = {"env_kwargs": {"max_episode_steps": 5}, "eval_episodes": 1}
    ts.train("gym/Pendulum-v1", frames=8, num_envs=2, steps=4, out=tmp_path, **short)
    command = ["eval", str(tmp_path), "--episodes", "1", "--plot", str(tmp_path / "plot.svg")]
    assert CliRunner().invoke(app, command).exit_code == 0
    assert "value" in (tmp_path / "plot.svg").read_text()
