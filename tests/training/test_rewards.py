"""`train` says so where a reward is missing, or is not the acting agent's."""

import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import (
    ChessEnv,
    EnvBase,
    OpenSpielEnv,
    RenameTransform,
    StepCounter,
    TicTacToeEnv,
    Transform,
    TransformedEnv,
)

import torchspecs as ts
from tests.toys import Ring

PICK_REWARD = "RenameTransform([('player0', 'reward')], ['reward'])"


@pytest.fixture
def train(tmp_path):
    return partial(ts.train, out=tmp_path / "run", frames=16, steps=16, eval_episodes=1, hidden=[4])


@pytest.fixture
def warnings_of(train):
    def messages(env, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert train(env, **options).illegal_actions == 0
        return [str(each.message) for each in caught if each.filename == __file__]

    return messages


def short(env):
    return TransformedEnv(env, StepCounter(6))


def test_chess_is_refused_for_its_shared_reward(train):
    with pytest.raises(ts.SetupError, match=r"share one reward.*pettingzoo/chess"):
        train(short(ChessEnv(include_fen=True, include_legal_moves=True)))


def test_a_game_that_pays_its_return_on_every_step_pays_each_reward_once_as_a_task():
    totals = []
    for raw in (
        OpenSpielEnv("cliff_walking(horizon=4)"),
        ts.make("openspiel/cliff_walking", horizon=4),
    ):
        env = ts.with_mask(raw, lambda td: [0, 1, 0, 0])  # Up, away from the cliff.
        totals.append(env.rollout(4)["next"][env.reward_key].sum())
    assert totals == [-1 - 2 - 3 - 4, -4]


def test_your_own_transform_of_the_reward_is_taken_to_correct_it(warnings_of):
    class OnePerStep(Transform):
        def _apply_transform(self, reward):
            return reward.clamp(min=-1)

    env = OpenSpielEnv("cliff_walking(horizon=4)")
    correction = OnePerStep(env.reward_keys, env.reward_keys)
    correction.set_missing_tolerance(True)
    assert not warnings_of(TransformedEnv(env, correction))


def test_two_rewards_behind_one_action_are_refused(train, tmp_path):
    with pytest.raises(ts.SetupError, match=r"take turns.*pettingzoo/tictactoe") as error:
        train(TicTacToeEnv(), mask="mask")
    assert PICK_REWARD in str(error.value)
    assert not (tmp_path / "run").exists()


def test_the_advice_for_one_player_trains_with_no_warning(warnings_of):
    pick = RenameTransform([("player0", "reward")], ["reward"])
    assert not warnings_of(TransformedEnv(TicTacToeEnv(single_player=True), pick), mask="mask")


def test_a_reward_that_no_spec_declares_is_learned_from(train):
    class Pay(Transform):
        def _step(self, td, following):
            return following.set("reward", following["player0", "reward"] * 0 + 1)

    env = TransformedEnv(TicTacToeEnv(single_player=True), Pay())
    assert 3 <= train(env, mask="mask").mean_return <= 5  # The moves of one game.


def test_a_reward_under_another_name_is_found(train):
    env = TransformedEnv(ts.with_mask(Ring()), RenameTransform(["reward"], ["score"]))
    with pytest.raises(ts.SetupError, match=r"pays 'score'\. Move.*\['score'\], \['reward'\]"):
        train(env)


@pytest.mark.parametrize(
    ("turn", "is_refused"),
    [(lambda t: t % 2, True), (lambda t: t % 3, True), (lambda t: t, False), (np.sin, False)],
    ids=["two players", "three players", "a count", "an angle"],
)
def test_players_who_share_an_action_are_refused(train, turn, is_refused):
    space = spaces.Dict(turn=spaces.Box(-1, 100, (1,)))
    env = TransformObservation(Ring(), lambda t: {"turn": np.float32([turn(np.sum(t))])}, space)
    with pytest.raises(ts.SetupError, match="took turns") if is_refused else nullcontext():
        train(env)


class Unpaid(EnvBase):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec = Categorical(2)

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        return self.observation_spec.zero().update(self.full_done_spec.one())


def test_an_env_without_a_reward_spec_is_told_to_set_one(train):
    with pytest.raises(ts.SetupError, match="`reward_spec` is empty"):
        train(Unpaid())


def test_a_batch_of_games_that_also_give_their_state_as_text_trains(train):
    game = partial(OpenSpielEnv, "tic_tac_toe", return_state=True)
    assert train(game, num_envs=4, frames=64).frames == 64
