import io
import subprocess
import sys

import pytest

import torchspecs as ts
from tests.cli.common import TINY, last_json
from torchspecs.cli.moves import Menu
from torchspecs.storage.folder import RunFolder

STONES = "tests.games.toys:Stones"


@pytest.fixture
def play(cli, monkeypatch):
    def run(task, typed, *flags, status=0):
        cli("train", task, *TINY, "--hidden", "8", "--eval-episodes", "1", "--out", "run")
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return cli("play", "run", *["--task", task] * (":" in task), *flags, status=status)

    return run


def test_a_typo_and_an_illegal_move_are_asked_again(play):
    shown = play("openspiel/tic_tac_toe", "middle\n\n X(1, 1) \r\n1,1\n9\n")
    assert "[4] x(1,1)" in shown
    assert shown.count("You play") == shown.count("You play x(1,1).") == 1
    for wrong in ("middle", "1,1", "9"):
        assert f"'{wrong}' is not a legal move." in shown
    assert shown.rpartition("player_1 plays o(")[2].splitlines()[3][1] == "x"
    assert shown.endswith("The game was left unfinished.\n")


def test_a_game_is_played_to_its_end(play):
    shown = play(STONES, "0\n2\n2\n2\n1\n0\n", "--simulations", "300", "--seat", "PLAYER_1")
    # The search takes one of the nine stones, and then leaves a multiple of four.
    assert shown.index("player_0 plays 0.") < shown.index("You play 0.")
    assert shown.endswith("You lose. Returns: player_0 1, player_1 -1.\n")


def test_a_pettingzoo_board_is_drawn_from_the_observation(play):
    shown = play("pettingzoo/connect_four", "3\nq\n3\n")
    assert shown.count("You play 3.") == 1
    assert shown.rpartition("\n0 1 2 3 4 5 6\n")[0].splitlines()[-1][6] == "X"


@pytest.mark.parametrize(
    ("task", "typed", "said"),
    [
        ("pettingzoo/chess", "nf3\n", "You play Nf3."),
        ("pettingzoo/rps", "PAPER\n", "You play paper."),
        ("pettingzoo/leduc_holdem", "fold\n", "On the table: none."),
        ("pettingzoo/texas_holdem_no_limit", "", "Your hand: ['"),
        ("pettingzoo/hanabi", "", "Life tokens: 3"),
        ("openspiel/goofspiel", "13\n", "You play Bid: 13."),
        ("openspiel/othello", "d3\n", "You play d3."),
        ("examples.own_game:Domineering", "c2\n", "2 . . | . ."),
    ],
)
def test_moves_go_by_their_names(play, task, typed, said):
    assert said in play(task, typed)


def test_a_secret_move_is_shown_only_after_yours(play):
    before, _, after = play("pettingzoo/rps", "rock\n", "--seat", "1").partition("You play rock.")
    assert "player_0 plays" not in before
    assert "Their last move: none." in before
    assert "Their last move: " in after
    assert "none" not in after


def test_hidden_cards_and_moves_stay_hidden(play):
    shown = play("openspiel/phantom_ttt", "", "--seat", "1")
    assert "player_0 moves." in shown
    assert "x" not in shown.partition("player_0 moves.")[2]


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [("gym/Taxi-v4", [], "two or more players"), (STONES, ["--seat", "2"], "unknown seat '2'")],
)
def test_what_cannot_be_played_says_why(play, task, flags, message):
    assert message in play(task, "", *flags, status=2)


@pytest.mark.slow
def test_the_end_of_input_quits_cleanly(tmp_path):
    ts.train("openspiel/kuhn_poker", frames=16, num_envs=4, eval_episodes=1, out=tmp_path)
    command = [sys.executable, "-m", "torchspecs", "play", str(tmp_path)]
    done = subprocess.run(command, input=b"\xff\x1b[A\n", capture_output=True, check=True)
    assert b"is not a legal move" in done.stdout
    assert b"\x1b" not in done.stdout
    assert b"Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("names", "typed", "action"),
    [
        ({0: "x0", 3: "x3"}, "3", 3),
        ({0: "Bid: 1", 1: "Bid: 2", 2: "Bid: 3"}, "2", 1),
        ({19: "d3", 26: "c4"}, "26", 26),
        ({19: "d3", 26: "c4"}, "[19]", 19),
        ({5: "bxc3", 9: "Bxc3"}, "Bxc3", 9),
        ({0: "-1", 1: "0", 2: "1"}, "-1", 0),
        ({0: "-1", 1: "0", 2: "1"}, "1", 2),
        ({0: "+", 1: "-"}, "-", 1),
        ({4: "pass", 7: "pass"}, "7", 7),
    ],
)
def test_a_typed_move_is_read(names, typed, action):
    assert Menu(names).read(typed) == action


@pytest.mark.parametrize(
    ("names", "typed", "message"),
    [
        ({5: "bxc3", 9: "Bxc3"}, "BXC3", "may be [5] bxc3 or [9] Bxc3"),
        ({0: "Bid: 1", 1: "Bid: 2"}, "0", "not a legal move"),
        ({0: "Fold", 1: "Call"}, "Cal", "Did you mean Call?"),
        ({0: "+", 1: "-"}, "?", "not a legal move"),
    ],
)
def test_a_doubtful_move_is_not_guessed(names, typed, message):
    assert message in Menu(names).read(typed)


def test_opponents_go_by_name_in_both_commands(cli):
    task, small = "openspiel/tic_tac_toe", [*TINY, "--eval-episodes", "4"]
    shown = cli("train", task, *small, "--opponent", "Minimax", "--out", "run")
    assert RunFolder("run").read()["options"]["opponent"] == "minimax:2"
    assert [line.split()[:2] for line in shown.splitlines()[-3:]] == [
        ["player_0", "2"],
        ["player_1", "2"],
        ["all", "4"],
    ]
    flags = ["eval", "run", "--episodes", "6", "--json", "--opponent"]
    perfect = last_json(cli(*flags, "minimax:9"))
    assert (perfect["win_rate"], perfect["by_seat"]["player_1"]["games"]) == (0, 3)
    assert perfect["opponent"] == "minimax:9"
    assert last_json(cli(*flags, "run", "--sample"))["outcomes"]["games"] == 6
    assert "Did you mean 'mcts'" in cli(*flags, "mtcs", status=2)


def test_a_config_file_finds_the_opponents_run_beside_it(cli, tmp_path):
    small = [*TINY, "--eval-episodes", "1"]
    cli("train", STONES, *small, "--out", "setup/first")
    for number, (typed, stored) in enumerate(
        [("first", str(tmp_path / "setup/first")), ("Pool", "pool")]
    ):
        (tmp_path / "setup/config.yaml").write_text(f"opponent: {typed}\n")
        cli("train", STONES, *small, "--config", "setup/config.yaml", "--out", str(number))
        assert RunFolder(str(number)).read()["options"]["opponent"] == stored
