import numpy as np
import pyspiel
import pytest
from gymnasium import spaces

import torchspecs as ts
from tests.toys import Bandit
from tests.training.tasks import Doors, Recall

SMALL = {"num_envs": 32, "steps": 6, "minibatch": 96, "lr": 1e-2, "hidden": 32, "eval_episodes": 96}


@pytest.fixture
def learn(tmp_path):
    def run(factory, **options):
        ts.register("test/learn", factory)
        return ts.train("test/learn", out=tmp_path, overwrite=True, **{**SMALL, **options})

    return run


def test_ppo_learns_with_the_mask_and_not_without(learn):
    masked = learn(Doors, frames=2000)
    assert (masked.mean_return, masked.illegal_actions) == (1, 0)
    assert learn(lambda: Doors(masked=False), frames=2000).mean_return < 0.3


@pytest.mark.parametrize("cell", ["gru", pytest.param("lstm", marks=pytest.mark.slow)])
def test_only_a_recurrent_policy_solves_a_task_that_needs_memory(learn, cell):
    assert learn(Recall, frames=8000, target_return=1, recurrent=cell).mean_return == 1
    assert learn(Recall, frames=2000).mean_return < 0.7


def near(value, goal):
    return -float(np.square(value - np.array(goal)).sum())


KNOWN_OPTIMA = {
    "10 and 5": (spaces.MultiDiscrete([10, 5]), lambda a: (a[0] == 7) / 2 + (a[1] == 2) / 2),
    "2 discrete, 2 continuous": (
        spaces.Dict(pick=spaces.Discrete(2), aim=spaces.Box(-1, 1, (2,))),
        lambda a: (a["pick"] == 1) + near(a["aim"], [0.5, -0.3]),
    ),
    "10 discrete, 1 continuous": (
        spaces.Tuple((spaces.Discrete(10), spaces.Box(0, 4, (1,)))),
        lambda a: (a[0] == 8) + near(a[1], [3.0]),
    ),
    "continuous": (spaces.Box(-1, 1, (2,)), lambda a: 1 + near(a, [0.5, -0.3])),
}


@pytest.mark.parametrize("name", KNOWN_OPTIMA)
def test_each_kind_of_space_trains_to_its_optimum(learn, name):
    result = learn(lambda: Bandit(*KNOWN_OPTIMA[name]), frames=10_000, target_return=0.98)
    assert 0.98 <= result.mean_return <= 1


@pytest.mark.slow
def test_taxi_is_solved_with_the_mask_and_not_without(tmp_path):
    masked = ts.train("gym/Taxi-v4", target_return=7, out=tmp_path / "masked")
    assert (masked.mean_return >= 7, masked.illegal_actions) == (True, 0)
    unmasked = ts.train("gym/Taxi-v4", mask=False, frames=masked.frames, out=tmp_path / "not")
    assert unmasked.mean_return < -20


@pytest.mark.slow
def test_self_play_beats_a_random_opponent(tmp_path):
    result = ts.train("pettingzoo/tictactoe", frames=60_000, eval_episodes=200, out=tmp_path)
    assert result.figures["win_rate"] > 0.78
    assert result.illegal_actions == 0


@pytest.mark.slow
def test_tic_tac_toe_is_never_lost_whatever_the_opponent_plays(tmp_path):
    policy = ts.train("openspiel/tic_tac_toe", eval_episodes=2, out=tmp_path).policy

    def worst(state, seat):
        if state.is_terminal():
            return state.returns()[seat]
        moves = [policy.act(state)] if state.current_player() == seat else state.legal_actions()
        return min(worst(state.child(move), seat) for move in moves)

    start = pyspiel.load_game("tic_tac_toe").new_initial_state()
    assert [worst(start, seat) for seat in (0, 1)] == [0, 0]


@pytest.mark.slow
def test_dependent_hybrid_actions_are_learned(tmp_path):
    result = ts.train("demo/skirmish", target_return=0.98, out=tmp_path)
    assert (result.mean_return >= 0.98, result.illegal_actions) == (True, 0)
