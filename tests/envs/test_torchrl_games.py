"""TorchRL's own games are masked in one line, and their packages judge the actions."""

import copy
import warnings

import chess
import pyspiel
import pytest
import torch
from torchrl.envs import ChessEnv, OpenSpielEnv, SerialEnv, TicTacToeEnv, check_env_specs
from torchrl.envs.utils import MarlGroupMapType

import torchspecs as ts

SEATS = {"second": ["player_1"], "first": ["player_0"]}
GOOFSPIEL = "goofspiel(num_cards=4,points_order=descending)"


def by_player(raw, td, name):
    """Each player's entry, in OpenSpiel's order."""
    entries = {}
    for group, agents in raw.group_map.items():
        entries.update(zip(agents, td[group, name], strict=True))
    return [entries[name] for name in sorted(entries)]


def replay(game, raw, steps):
    """Play the actions in OpenSpiel itself, and compare each mask with its legal actions."""
    state = pyspiel.load_game(game).new_initial_state()
    for td in steps:
        masks, actions = (by_player(raw, td, name) for name in ("action_mask", "action"))
        actions = [int(one.argmax() if one.ndim else one) for one in actions]
        together = state.is_simultaneous_node()
        for player in range(len(masks)) if together else [state.current_player()]:
            assert masks[player].nonzero()[:, 0].tolist() == state.legal_actions(player)
            assert actions[player] in state.legal_actions(player)
        if together:
            state.apply_actions(actions)
        else:
            player = state.current_player()
            assert by_player(raw, td, "active") == [seat == player for seat in range(len(masks))]
            state.apply_action(actions[player])
        assert by_player(raw, td["next"], "reward") == state.returns()
        if state.is_terminal():
            state = state.get_game().new_initial_state()


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("tic_tac_toe", {}),
        ("tic_tac_toe", {"categorical_actions": True, "group_map": SEATS}),
        ("connect_four", {"group_map": MarlGroupMapType.ONE_GROUP_PER_AGENT}),
        ("chess", {"categorical_actions": True}),
        (GOOFSPIEL, {}),
        (GOOFSPIEL, {"categorical_actions": True, "group_map": SEATS}),
    ],
)
def test_open_spiel_agrees_with_every_mask_and_action(game, options):
    env = ts.with_mask(raw := OpenSpielEnv(game, **options))
    assert env.mask_source == "the action spec"
    policy = ts.MaskedPolicy(env)
    for player in (None, policy):
        replay(game, raw, env.rollout(20, player, break_when_any_done=False))
    report = ts.check(env, policy, steps=4)
    assert report.ok
    assert {finding.code for finding in report.findings} <= {"never-allowed"}


@pytest.mark.parametrize("game", ["tic_tac_toe", GOOFSPIEL])
def test_a_batch_of_open_spiel_games_is_masked(game):
    env = ts.with_mask(SerialEnv(2, lambda: OpenSpielEnv(game)))
    for steps in env.rollout(12, ts.MaskedPolicy(env), break_when_any_done=False):
        replay(game, OpenSpielEnv(game), steps)


def test_a_copy_of_an_open_spiel_game_plays_on_its_own():
    env = ts.with_mask(raw := OpenSpielEnv("tic_tac_toe"))
    env.rollout(3)
    replay("tic_tac_toe", raw, copy.deepcopy(env).rollout(9))


def test_a_rule_need_not_leave_an_action_to_the_player_who_waits():
    no_first_column = (torch.arange(7) > 0).expand(2, 7)
    env = ts.with_mask(OpenSpielEnv("connect_four"), lambda td: no_first_column)
    players = env.rollout(6)["agents"]
    assert not players["action"][players["active"]][:, 0].any()


def test_check_gives_the_line_for_open_spiel_without_with_mask():
    (finding,) = ts.check(OpenSpielEnv("tic_tac_toe"), steps=4).findings
    assert (finding.code, finding.fix) == ("unadopted-mask", "env = ts.with_mask(env)")


def test_open_spiel_trains_and_is_scored_against_random_players(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        result = ts.train(
            OpenSpielEnv("tic_tac_toe"), out=tmp_path / "run", frames=16, steps=16, eval_episodes=2
        )
    assert (result.mask_source, result.illegal_actions) == ("the action spec", 0)
    assert "win_rate" in result.figures


@pytest.mark.slow
def test_self_play_finds_the_only_winning_move_in_nim(tmp_path):
    game = "nim(pile_sizes=1;4,is_misere=False)"
    options = {"frames": 4096, "steps": 128, "eval_episodes": 2, "seed": 0}
    result = ts.train(OpenSpielEnv(game, categorical_actions=True), out=tmp_path / "run", **options)
    env = ts.with_mask(OpenSpielEnv(game, categorical_actions=True))
    first = result.policy(env.reset().expand(200).clone())["agents", "action"][:, 0]
    state = pyspiel.load_game(game).new_initial_state()
    # It leaves two equal piles. A random player finds it in one game of five.
    assert [state.action_to_string(move) for move in first].count("pile:2, take:3;") > 160


def test_python_chess_agrees_with_every_mask_and_action():
    env = ts.with_mask(ChessEnv(include_fen=True, include_legal_moves=True))
    check_env_specs(env)
    policy = ts.MaskedPolicy(env)
    for td in env.rollout(20, policy):
        board = chess.Board(td["fen"])
        allowed = {ChessEnv.san_moves[move] for move in td["action_mask"].nonzero()[:, 0]}
        assert set(map(board.parse_san, allowed)) == set(board.legal_moves)
        assert ChessEnv.san_moves[td["action"]] in allowed
    assert ts.check(env, policy, steps=2).ok


@pytest.mark.parametrize("single_player", [False, True])
def test_tic_tac_toe_is_played_on_empty_cells(single_player):
    env = ts.with_mask(TicTacToeEnv(single_player=single_player), mask="mask")
    steps = env.rollout(40, policy := ts.MaskedPolicy(env), break_when_any_done=False)
    empty = steps["board"].flatten(-2) == -1
    assert steps["action_mask"].equal(empty)
    assert empty.gather(-1, steps["action"][:, None]).all()
    assert ts.check(env, policy, steps=20).findings == []


def test_tic_tac_toe_asks_for_the_name_of_its_mask():
    with pytest.raises(ts.SetupError, match=r'ts\.with_mask\(env, mask="mask"\)'):
        ts.with_mask(TicTacToeEnv())
