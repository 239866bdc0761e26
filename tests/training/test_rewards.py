"""`train` says so where a reward is missing, or is not the acting agent's."""

import re
import warnings
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from torchrl.envs import (
    ChessEnv,
    OpenSpielEnv,
    RenameTransform,
    RewardClipping,
    SerialEnv,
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


def test_chess_trains_with_a_warning_of_its_shared_reward(warnings_of):
    (message,) = warnings_of(short(ChessEnv(include_fen=True, include_legal_moves=True)))
    assert re.search(r"share one reward.*pettingzoo/chess", message)


@pytest.mark.parametrize("batch", [lambda make: make(), partial(SerialEnv, 2)])
def test_a_game_that_pays_its_return_on_every_step_gets_a_warning(warnings_of, batch):
    (message,) = warnings_of(batch(lambda: OpenSpielEnv("cliff_walking(horizon=4)")))
    assert re.search(r"pays the return so far.*openspiel/cliff_walking", message)


def test_that_game_pays_each_reward_once_as_a_task():
    totals = []
    for raw in (
        OpenSpielEnv("cliff_walking(horizon=4)"),
        ts.make("openspiel/cliff_walking", horizon=4),
    ):
        env = ts.with_mask(raw, lambda td: [0, 1, 0, 0])  # Up, away from the cliff.
        totals.append(env.rollout(4)["next"][env.reward_key].sum())
    assert totals == [-1 - 2 - 3 - 4, -4]


def test_a_transform_of_the_reward_is_taken_to_correct_it(warnings_of):
    env = OpenSpielEnv("cliff_walking(horizon=4)")
    assert not warnings_of(TransformedEnv(env, RewardClipping(-1, 1, in_keys=env.reward_keys)))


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
    ("turn", "warns"),
    [(lambda t: t % 2, True), (lambda t: t % 3, True), (lambda t: t, False), (np.sin, False)],
    ids=["two players", "three players", "a count", "an angle"],
)
def test_players_who_share_an_action_get_a_warning(warnings_of, turn, warns):
    space = spaces.Dict(turn=spaces.Box(-1, 100, (1,)))
    env = TransformObservation(Ring(), lambda t: {"turn": np.float32([turn(np.sum(t))])}, space)
    assert any("took turns" in message for message in warnings_of(env)) == warns
