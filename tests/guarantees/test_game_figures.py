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
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import BaseWrapper
from pettingzoo.utils.conversions import parallel_to_aec
from torchrl.envs import (
    OpenSpielEnv,
    ParallelEnv,
    PettingZooWrapper,
    RenameTransform,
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


class Blindfold(BaseWrapper):
    def observe(self, agent):
        seen = super().observe(agent)
        return {**seen, "observation": seen["observation"] * 0}


class Slippery(BaseWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.dice = np.random.default_rng(0)


class Logged(BaseWrapper):
    def step(self, action):
        super().step(action)


@pytest.mark.parametrize("wrapper", [Blindfold, Slippery])
def test_a_search_does_not_see_through_a_wrapper_of_an_open_game(wrapper):
    def play(game):
        env = ts.with_mask(game)
        return ts.evaluate(env.rand_action, env, opponent="minimax:1", episodes=2).outcomes

    assert play(Logged(tictactoe.env()))["games"] == 2
    env = wrapper(tictactoe.env())
    with pytest.raises(ts.SetupError, match=f"wrapper {wrapper.__name__}.*hides_nothing"):
        play(env)
    env.metadata = {**env.metadata, "hides_nothing": True}
    assert play(env)["games"] == 2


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


def test_a_search_is_judged_by_the_middle_game_too():
    class Widening(Stones):
        def _legal(self):
            return [0] if self.left > 66 else super()._legal()

        def step(self, action):
            steps.append(action)
            assert len(steps) < 20_000, "the search has begun"
            super().step(action)

    steps = []
    env = ts.with_mask(Widening(stones=90))
    with pytest.raises(ts.SetupError, match="or fewer plies"):
        ts.evaluate(env.rand_action, env, opponent="minimax:20", episodes=1)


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


@pytest.mark.parametrize("pay", [0.5, 0, -0.1])
def test_equal_returns_below_the_pay_of_a_win_are_draws(pay):
    result = ts.evaluate(on_tensordicts(perfect), partial(Stones, pay=(pay, pay)), episodes=8)
    assert (result.outcomes["draws"], result.win_rate) == (8, 0)


@pytest.mark.parametrize(("pay", "of_a_team"), [(1, "wins"), (-1, "losses")])
def test_what_may_be_a_draw_or_a_teams_result_is_left_out_until_the_game_says(pay, of_a_team):
    game = Stones(pay=(pay, pay))
    play = partial(ts.evaluate, on_tensordicts(perfect), game, episodes=8)
    with pytest.warns(UserWarning, match='"cooperative": True.*"cooperative": False'):
        result = play()
    assert (result.mean_return, result.win_rate, result.outcomes) == (pay, None, {})
    game.metadata = {"cooperative": True}
    assert play().outcomes[of_a_team] == 8
    game.metadata = {"cooperative": False}
    assert play().outcomes["draws"] == 8


def test_one_game_repeated_has_no_standard_error():
    policy = ts.MaskedPolicy(wrapped_game())
    with pytest.warns(UserWarning, match="one game repeated.*greedy=False"):
        result = ts.evaluate(policy, Stones, opponent="self", episodes=20)
    errors = result.standard_error, result.by_seat["player_0"]["win_error"]
    assert np.isnan([*errors, result.outcomes["win_error"]]).all()
    varied = ts.evaluate(policy, Stones, opponent="self", episodes=20, greedy=False, seed=0)
    assert varied.standard_error > 0


class Duel(Pennies):
    """Both show a coin at once, and 1 beats 0. `pay` is for the loser, a draw and the winner."""

    metadata: ClassVar = {"name": "duel"}

    def __init__(self, pay=(-1, 0, 1)):
        self.pay = pay

    def step(self, coins):
        seen, _, *rest = super().step(coins)
        lead = coins["player_0"] - coins["player_1"]
        return seen, {"player_0": self.pay[1 + lead], "player_1": self.pay[1 - lead]}, *rest


def test_a_zero_sum_game_of_simultaneous_moves_is_not_scored_against_itself(tmp_path):
    sizes = {"frames": 512, "num_envs": 8, "steps": 8, "lr": 0.03, "eval_episodes": 200}
    run = ts.train(Duel, out=tmp_path, hidden=8, **sizes)
    for result in (run, ts.evaluate(run.policy, Duel, episodes=200, seed=0)):
        assert result.outcomes["losses"] == 0
        assert result.mean_return == result.win_rate == pytest.approx(0.5, abs=0.15)


def test_declared_rivals_who_move_at_once_meet_the_random_opponent():
    game = Duel(pay=(0, 0.5, 1))
    game.metadata = {"cooperative": False}
    env = ts.with_mask(game)
    assert ts.evaluate(ts.MaskedPolicy(env), env, episodes=8).outcomes["games"] == 8


def test_agents_who_earn_nothing_together_keep_their_seats_and_their_hook():
    shown = set()

    class Idle(Duel):
        def step(self, coins):
            shown.update(map(int, coins.values()))
            return super().step(coins)

    env = ts.with_mask(Idle(pay=(0, 0, 0)))
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: [False, True])
    assert ts.evaluate(policy, env, episodes=8).outcomes == {}
    assert shown == {1}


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
    with pytest.raises(ts.SetupError, match=r"took turns.*another name.*RenameTransform"):
        ts.train(SharedAction(name), out=tmp_path, **TINY)
    assert not (tmp_path / "checkpoint.pt").exists()
    env = TransformedEnv(ts.with_mask(SharedAction(name)), RenameTransform([name], ["phase"]))
    assert ts.train(env, out=tmp_path, **TINY).mean_return == 4


def test_one_player_whose_side_is_shown_is_not_refused(tmp_path):
    class EitherSide(SharedAction):
        """The env answers each move itself, so only the last one hands the turn over."""

        def reset(self, *, seed=None, options=None):
            self.side = 1 - getattr(self, "side", 0)
            self.moves = 0
            return {self.name: self.side}, {}

        def step(self, action):
            _, reward, is_over, *rest = super().step(action)
            return {self.name: self.side ^ is_over}, reward, is_over, *rest

    assert ts.train(EitherSide("current_player"), out=tmp_path, **TINY).mean_return == 4


def test_a_turn_of_the_wheel_is_not_refused(tmp_path):
    class Wheel(SharedAction):
        def step(self, action):
            _, *rest = super().step(action)
            return {self.name: int(action)}, *rest

    with pytest.warns(UserWarning, match="took turns"):
        assert ts.train(Wheel("turn"), out=tmp_path, **TINY).mean_return == 4
