"""Wins, searches and exploitability are true, or are refused or left out."""

import re
from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv as ZooParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec
from torchrl.envs import (
    OpenSpielEnv,
    ParallelEnv,
    PettingZooWrapper,
    RewardScaling,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)

import torchspecs as ts
from tests.games.toys import Bids, Stones, on_tensordicts, perfect, take_one

TINY = {"frames": 32, "steps": 8, "hidden": 8, "eval_episodes": 2}


class Undeclared(Stones):
    metadata: ClassVar = {"name": "stones"}


class Pennies(ZooParallelEnv):
    """Both show a coin at once. The first wins if they match, so the game is worth 0."""

    metadata: ClassVar = {"name": "pennies", "hides_nothing": True}
    possible_agents: ClassVar = ["player_0", "player_1"]
    render_mode = None

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, coins):
        pay = 1 if coins["player_0"] == coins["player_1"] else -1
        self.agents = []
        flags = (dict.fromkeys(coins, value) for value in (True, False, {}))
        return dict.fromkeys(coins, 1), {"player_0": pay, "player_1": -pay}, *flags


@pytest.mark.parametrize("opponent", ["minimax:9", "mcts:100"])
def test_a_search_needs_the_game_to_declare_that_it_hides_nothing(opponent):
    play = partial(ts.evaluate, on_tensordicts(take_one), opponent=opponent, episodes=2, seed=0)
    game = Undeclared(stones=7)
    with pytest.raises(ts.SetupError, match='add "hides_nothing": True to the env'):
        play(game)
    game.metadata = {**game.metadata, "hides_nothing": True}
    assert play(game).outcomes["losses"] == 2


def test_a_policy_guides_no_search_in_an_undeclared_game(tmp_path):
    policy = ts.train(Undeclared, out=tmp_path, num_envs=4, **TINY).policy
    with pytest.raises(ts.SetupError, match="hides_nothing"):
        ts.evaluate(policy, Undeclared, simulations=8)


def test_a_search_never_sees_a_move_that_was_made_at_the_same_time():
    env = ts.with_mask(parallel_to_aec(Pennies()))
    with pytest.raises(ts.SetupError, match="move at once"):
        ts.evaluate(env.rand_action, env, opponent="minimax")


def test_a_search_values_a_game_by_the_lead_and_not_by_the_pay():
    # Its win is worth less than 0, which an unfinished game must not look better than.
    game = partial(Stones, stones=3, pay=(-1, -3))
    result = ts.evaluate(on_tensordicts(perfect), game, opponent="minimax:1", episodes=20, seed=0)
    assert result.by_seat["player_1"]["losses"] == 10


@pytest.mark.parametrize(
    ("task", "opponent"),
    [
        ("openspiel/connect_four", "minimax:99"),
        ("pettingzoo/connect_four", "minimax:12"),
        ("openspiel/backgammon", "minimax:6"),
        ("pettingzoo/connect_four", "mcts:100000"),
    ],
)
def test_a_search_that_would_never_answer_is_refused(task, opponent):
    env = ts.make(task, seed=0)
    with pytest.raises(ts.SetupError, match=r'Use "m\w+:\d+" or fewer'):
        ts.evaluate(env.rand_action, env, opponent=opponent, episodes=1)


def test_the_depth_that_a_refusal_offers_is_accepted():
    # With a win at hand and no other move allowed, the search itself takes no time.
    def only_the_last_stone(td):
        return torch.tensor([True, False, False]).expand(2, 3)

    class Short(Stones):
        def step(self, action):
            self.left = 1 if action == 0 and self.left == self.stones else self.left
            super().step(action)

    env = ts.with_mask(Short(stones=90), only_the_last_stone)
    with pytest.raises(ts.SetupError) as refusal:
        ts.evaluate(env.rand_action, env, opponent="minimax:99", episodes=2)
    offered = re.search(r'Use "(minimax:\d+)"', str(refusal.value))[1]
    assert ts.evaluate(env.rand_action, env, opponent=offered, episodes=2).episodes == 2


def test_a_deep_search_of_a_small_game_is_played():
    env = ts.make("openspiel/tic_tac_toe")
    assert ts.evaluate(env.rand_action, env, opponent="minimax:99", episodes=1).win_rate == 0


def wrapped_game():
    return ts.with_mask(Stones())


@pytest.mark.parametrize(
    "source",
    [
        lambda: wrapped_game,
        lambda: lambda: TransformedEnv(wrapped_game(), StepCounter(50)),
        lambda: SerialEnv(4, wrapped_game),
        pytest.param(
            lambda: ParallelEnv(2, wrapped_game, mp_start_method="fork"), marks=pytest.mark.slow
        ),
    ],
    ids=["factory", "transformed", "serial", "parallel"],
)
def test_a_batch_of_wrapped_games_is_played_against_an_opponent(source):
    # Against itself, perfect play wins and loses equally often.
    play = partial(ts.evaluate, on_tensordicts(perfect), env := source(), episodes=32, seed=0)
    try:
        result = play()
        assert result.by_seat["player_0"]["win_rate"] == 1
        assert result.by_seat["player_1"]["win_rate"] > 0.5
        assert result.mean_return == pytest.approx(2 * result.win_rate - 1)
        assert play(opponent=perfect).by_seat["player_1"]["wins"] == 0
    finally:
        if isinstance(env, ParallelEnv):
            env.close(raise_if_closed=False)


def test_a_factory_of_wrapped_games_trains_against_a_search(tmp_path):
    def game():
        return ts.with_mask(Stones(stones=3))

    result = ts.train(game, opponent="minimax", num_envs=2, out=tmp_path, **TINY)
    assert result.by_seat["player_1"]["losses"] == 1


def test_a_game_in_torchrls_wrapper_is_played_against_an_opponent():
    env = ts.with_mask(PettingZooWrapper(Stones(), use_mask=True, categorical_actions=True))
    assert ts.evaluate(env.rand_action, env, episodes=4).outcomes["games"] == 4


def test_torchrls_game_of_simultaneous_moves_is_played_against_an_opponent():
    env = ts.with_mask(OpenSpielEnv("matrix_rps", categorical_actions=True))
    result = ts.evaluate(ts.MaskedPolicy(env), env, episodes=30, seed=0)
    assert min(result.outcomes[kind] for kind in ("wins", "draws", "losses")) > 0


def test_an_opponents_move_outside_the_policys_hook_is_not_illegal():
    env = ts.with_mask(Bids())
    policy = ts.MaskedPolicy(env, mask_hook=ts.Bounds(lambda td: (0, 0.01)))
    result = ts.evaluate(policy, env, opponent=lambda *_: [0.1], episodes=4)
    assert (result.outcomes["losses"], result.illegal_actions) == (4, 0)


@pytest.mark.parametrize("pay", [0.5, 0, -1])
def test_equal_returns_are_draws_whatever_they_pay(pay):
    result = ts.evaluate(on_tensordicts(perfect), partial(Stones, pay=(pay, pay)), episodes=8)
    assert (result.outcomes["draws"], result.win_rate) == (8, 0)


@pytest.mark.parametrize("opponent", [None, take_one])
@pytest.mark.parametrize(("pay", "kind"), [(1, "wins"), (0, "draws"), (-1, "losses")])
def test_a_declared_team_wins_with_a_positive_return(opponent, pay, kind):
    game = Stones(pay=(pay, pay))
    game.metadata = {"cooperative": True}
    result = ts.evaluate(on_tensordicts(perfect), game, opponent=opponent, episodes=4)
    assert result.outcomes[kind] == 4


def test_players_who_win_and_lose_together_are_a_team():
    class Together(Stones):
        games = 0

        def step(self, action):
            self.pay = (1, 1) if self.games % 4 else (-1, -1)
            super().step(action)
            self.games += action is not None and not self.left

    result = ts.evaluate(on_tensordicts(perfect), Together(), episodes=8)
    assert (result.outcomes["wins"], result.outcomes["losses"]) == (6, 2)


def test_a_game_with_a_nan_return_has_no_outcome():
    with pytest.warns(UserWarning, match="NaN"):
        result = ts.evaluate(on_tensordicts(perfect), Stones(pay=(np.nan, 0)), episodes=4)
    assert result.outcomes["games"] == 0


@pytest.mark.parametrize(
    ("game", "is_exact"),
    [
        ("dark_hex_ir(board_size=2)", False),
        ("dark_hex(board_size=2)", True),
        ("goofspiel(num_cards=4,points_order=descending)", True),
    ],
)
def test_exploitability_is_left_out_under_imperfect_recall(game, is_exact):
    env = ts.make(f"openspiel/{game}")
    figures = ts.evaluate(ts.MaskedPolicy(env), env, episodes=1, greedy=False).figures
    assert ("exploitability" in figures) == is_exact


def cliff():
    return OpenSpielEnv("cliff_walking(horizon=10)", categorical_actions=True)


def upwards(td):
    return td.set("action", torch.ones(td.shape, dtype=torch.int64))


@pytest.mark.parametrize(
    "source",
    [
        cliff,
        lambda: SerialEnv(2, cliff),
        lambda: ParallelEnv(2, cliff, mp_start_method="fork"),
        lambda: TransformedEnv(env := cliff(), RewardScaling(0, 0.1, in_keys=env.reward_keys)),
    ],
    ids=["alone", "serial", "parallel", "scaled"],
)
def test_a_game_that_pays_its_return_on_every_step_is_not_evaluated(source):
    with pytest.raises(ts.SetupError, match="pays the return so far") as refusal:
        ts.evaluate(upwards, source(), episodes=1)
    task = re.search(r'Use the task "(.*?)"', str(refusal.value))[1]
    assert ts.evaluate(upwards, task, episodes=1).mean_return == -10


def test_a_game_that_pays_its_return_on_every_step_is_not_trained_on(tmp_path):
    with pytest.raises(ts.SetupError, match="pays the return so far"):
        ts.train(cliff(), out=tmp_path / "run", **TINY)
    assert not (tmp_path / "run" / "checkpoint.pt").exists()


class SharedAction(gym.Env):
    """Two movers alternate, and `name` is the observation that says whose move it is."""

    action_space = spaces.Discrete(2)

    def __init__(self, name):
        self.name = name
        self.observation_space = spaces.Dict({name: spaces.Discrete(2)})

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return {self.name: 0}, {}

    def step(self, action):
        self.moves += 1
        return {self.name: self.moves % 2}, 1.0, self.moves == 4, False, {}


@pytest.mark.parametrize("name", ["turn", "current_player"])
def test_players_who_take_turns_at_one_action_are_refused(tmp_path, name):
    with pytest.raises(ts.SetupError, match=r"took turns.*another name"):
        ts.train(SharedAction(name), out=tmp_path, **TINY)
    assert not (tmp_path / "checkpoint.pt").exists()
    assert ts.train(SharedAction("phase"), out=tmp_path, **TINY).mean_return == 4
