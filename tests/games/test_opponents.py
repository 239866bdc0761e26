import copy
import math
import statistics
from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from hypothesis import given, strategies as st
from torchrl.envs import PettingZooWrapper, StepCounter, TransformedEnv

import torchspecs as ts
from tests.games.toys import Bids, Stones, on_tensordicts, perfect, stones_left, take_one
from torchspecs.algorithms.ppo import PPO
from torchspecs.games.opponents.names import spelled
from torchspecs.games.opponents.pool import MOST_COPIES
from torchspecs.games.outcomes import record
from torchspecs.spec.tensordicts import as_tensordict
from torchspecs.storage.folder import RunFolder

TINY = {"num_envs": 4, "steps": 8, "hidden": 8, "epochs": 1, "eval_episodes": 4}
ACTIVE = "player", "active"


def counts(result):
    return {seat: (r["wins"], r["draws"], r["losses"]) for seat, r in result.by_seat.items()}


@pytest.fixture
def batches(monkeypatch):
    """Those that PPO learns from."""
    seen = []

    def noting(self, batch, progress, update=PPO.update):
        seen.append(as_tensordict(batch).clone())
        return update(self, batch, progress)

    monkeypatch.setattr(PPO, "update", noting)
    return seen


@pytest.mark.parametrize("pay", [(1, -1), (1, 0), (7, 5), (-1, -3)])
def test_wins_and_losses_are_counted_by_seat(pay):
    result = ts.evaluate(
        on_tensordicts(perfect), partial(Stones, pay=pay), opponent=perfect, episodes=50
    )
    assert counts(result) == {"player_0": (25, 0, 0), "player_1": (0, 0, 25)}
    assert (result.win_rate, result.episodes, result.mean_return) == (0.5, 50, sum(pay) / 2)
    assert result.outcomes["win_error"] == pytest.approx(0.5 / math.sqrt(49))


def test_a_policy_that_writes_no_action_is_told_so():
    with pytest.raises(ts.IllegalActionError, match=r"the action .* is missing"):
        ts.evaluate(lambda td: td, Stones)


def test_equal_returns_are_a_draw():
    game = partial(Stones, pay=(0.5, 0.5))
    result = ts.evaluate(on_tensordicts(perfect), game, opponent=perfect, episodes=8)
    assert counts(result) == {"player_0": (0, 4, 0), "player_1": (0, 4, 0)}


@pytest.mark.parametrize("bid", [1.5, math.nan])
def test_a_continuous_move_out_of_its_space_names_the_opponent(bid):
    with pytest.raises(ts.IllegalActionError, match="the opponent '<lambda>' returned"):
        ts.evaluate(ts.MaskedPolicy(env := ts.with_mask(Bids())), env, opponent=lambda *_: [bid])
    assert (
        ts.evaluate(ts.MaskedPolicy(env), env, opponent=lambda *_: [0.1], episodes=2).win_rate == 0
    )


def test_a_parallel_game_with_a_pool_is_evaluated_against_random_play(tmp_path):
    assert ts.train(Bids, opponent="pool", frames=32, out=tmp_path, **TINY).outcomes["games"] == 4


def test_a_game_that_ends_before_the_policys_turn_counts():
    result = ts.evaluate(on_tensordicts(perfect), Stones(stones=3), opponent=perfect, episodes=6)
    assert counts(result) == {"player_0": (3, 0, 0), "player_1": (0, 0, 3)}


def test_the_opponent_has_all_the_other_seats():
    game = partial(Stones, stones=5, players=3, pay=(2, -1))
    result = ts.evaluate(on_tensordicts(take_one), game, opponent=take_one, episodes=48)
    assert counts(result) == {
        "player_0": (0, 0, 16),
        "player_1": (16, 0, 0),
        "player_2": (0, 0, 16),
    }


@given(st.lists(st.sampled_from([1, 0, -1]), min_size=2, max_size=40))
def test_each_error_is_that_of_a_mean(results):
    found = record(results)
    for value, name in ((1, "win"), (0, "draw"), (-1, "loss")):
        hits = [float(each == value) for each in results]
        assert found[f"{name}_rate"] == pytest.approx(statistics.fmean(hits))
        assert found[f"{name}_error"] == pytest.approx(statistics.stdev(hits) / len(hits) ** 0.5)


@pytest.mark.parametrize("kwargs", [{}, {"start": 1}, {"listed": True}])
def test_a_function_gets_the_games_own_observation_and_gives_its_own_action(kwargs):
    def opponent(observation, mask):
        assert isinstance(observation, np.ndarray if "listed" in kwargs else dict)
        assert mask.tolist() == [take < stones_left(observation) for take in range(3)]
        return np.int64(perfect(observation, mask) + kwargs.get("start", 0))

    env = ts.with_mask(Stones(**kwargs))
    assert ts.evaluate(on_tensordicts(take_one), env, opponent=opponent, episodes=4).win_rate == 0


def test_a_rule_binds_the_opponent_and_the_policys_hook_does_not():
    masks = []

    def opponent(observation, mask):
        masks.append(mask.tolist())
        return int(np.flatnonzero(mask)[-1])

    env = ts.with_mask(Stones(), lambda td: torch.tensor([True, True, False]).expand(2, 3))
    policy = ts.MaskedPolicy(
        env, mask_hook=lambda td: torch.tensor([True, False, False]).expand(2, 3)
    )
    assert ts.evaluate(policy, env, opponent=opponent, episodes=2).illegal_actions == 0
    assert masks[0] == [True, True, False]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("move", "message"),
    [
        (2, "moved illegally: .* took action 2; allowed: 0"),
        (3, "returned 3"),
        (-1, "returned -1"),
        (0.5, "returned 0.5"),
        (None, "returned None"),
        ("1", "returned '1'"),
        ([0, 1], r"returned \[0, 1\]"),
    ],
)
def test_an_opponents_illegal_move_names_the_opponent(move, message, trains, tmp_path):
    def cheat(observation, mask):
        return move

    game, options = partial(Stones, stones=2), {"opponent": cheat}
    play = partial(ts.evaluate, on_tensordicts(take_one), game)
    play = partial(ts.train, game, frames=32, out=tmp_path, **TINY) if trains else play
    with pytest.raises(ts.IllegalActionError, match=f"the opponent 'cheat' {message}"):
        play(**options)


@pytest.mark.parametrize("as_tensordicts", [False, True])
def test_only_the_learners_moves_are_trained_on_and_its_seat_rotates(
    as_tensordicts, batches, tmp_path
):
    def build():
        env = ts.make("pettingzoo/tictactoe", num_envs=4)
        return TransformedEnv(env, StepCounter()) if as_tensordicts else env

    def first_free(observation, mask):
        return mask.argmax()

    ts.train(build(), opponent=first_free, frames=160, steps=40, eval_episodes=1, out=tmp_path)
    (batch,) = batches
    for env, steps in enumerate(batch):
        game = turn = 0
        for step in steps:
            seat, mover = (env + game) % 2, turn % 2
            assert step[ACTIVE].tolist() == [seat == mover == player for player in (0, 1)]
            if not step["next", "done"]:
                now, then = (
                    step["player", "observation"][mover],
                    step["next", "player", "observation"][1 - mover],
                )
                (cell,) = (then[..., 1] - now[..., 0]).flatten().nonzero()
                first = step["player", "action_mask"][mover].int().argmax()
                assert cell == (step["player", "action"][mover] if seat == mover else first)
            game, turn = (game + 1, 0) if step["next", "done"] else (game, turn + 1)
        assert game > 2


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_the_learner_learns_the_best_reply_to_its_opponent(algorithm, tmp_path):
    # With 8 stones the first player loses to perfect play, and can beat this one.
    game = partial(Stones, stones=8)
    options = {
        "algorithm": algorithm,
        "frames": 4000,
        "lr": 1e-2,
        "num_envs": 16,
        "eval_episodes": 4,
    }
    run = ts.train(game, opponent=take_one, out=tmp_path, **options)
    assert counts(run) == {"player_0": (2, 0, 0), "player_1": (2, 0, 0)}
    assert RunFolder(tmp_path).history()[-1]["train_return"] > 0.6


def test_seats_rotate_across_groups_and_where_players_move_at_once(batches, tmp_path):
    go = {"env_kwargs": {"board_size": 5}, **TINY}
    run = ts.train("pettingzoo/go", opponent="random", frames=32, out=tmp_path / "go", **go)
    assert list(run.by_seat) == ["black_0", "white_0"]
    ts.train("openspiel/goofspiel", opponent="random", frames=32, out=tmp_path / "bids", **TINY)
    assert batches[-1][ACTIVE][:, 0].tolist() == [[True, False], [False, True]] * 2


def test_torchrls_wrapper_takes_an_opponent(tmp_path):
    env = ts.with_mask(
        PettingZooWrapper(pettingzoo.make("aec", "classic/tictactoe-v3"), use_mask=True)
    )
    run = ts.train(
        env, opponent=lambda _, mask: mask.argmax(), frames=16, eval_episodes=2, out=tmp_path
    )
    assert (run.outcomes["games"], run.illegal_actions) == (2, 0)


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    options = {"frames": 6000, "lr": 1e-2, "num_envs": 16, "eval_episodes": 2}
    return ts.train(Stones, opponent="pool", out=tmp_path_factory.mktemp("run"), **options)


class TestPolicies:
    @pytest.mark.parametrize(
        "form",
        [
            lambda run: run.policy,
            lambda run: run.out,
            lambda run: str(run.out),
            lambda run: run.policy.act,
        ],
    )
    @pytest.mark.filterwarnings("ignore:Both players are greedy")
    def test_a_policy_or_its_run_plays_as_it_was_trained(self, master, form):
        result = ts.evaluate(on_tensordicts(perfect), Stones, opponent=form(master), episodes=8)
        assert counts(result) == {"player_0": (4, 0, 0), "player_1": (0, 0, 4)}

    def test_one_game_repeated_is_pointed_out(self, master, recwarn):
        ts.evaluate(master.policy, Stones, opponent="self", episodes=20, greedy=False, seed=0)
        assert not recwarn
        with pytest.warns(UserWarning, match="one game repeated"):
            ts.evaluate(master.policy, Stones, opponent="self", episodes=20)

    def test_the_pool_has_weaker_players_than_the_last(self, master):
        for policy in (master.policy, ts.load(master.out), ts.load(master.out, best=True)):
            result = ts.evaluate(policy, Stones, opponent="pool", episodes=200, seed=0)
            assert 0 < result.by_seat["player_1"]["wins"] < 100
        with pytest.raises(ts.SetupError, match="no pool"):
            ts.evaluate(copy.deepcopy(master.policy), Stones, opponent="pool")

    def test_an_opposing_policy_is_not_trained(self, master, tmp_path):
        before = copy.deepcopy(master.policy.state_dict())
        ts.train(
            Stones,
            init=master.policy,
            opponent=master.policy,
            frames=64,
            eval_episodes=2,
            out=tmp_path,
        )
        assert all(value.equal(before[key]) for key, value in master.policy.state_dict().items())

    def test_a_run_does_not_write_over_its_opponent(self, master):
        with pytest.raises(ts.SetupError, match="would replace"):
            ts.train(Stones, opponent=master.out, out=master.out, overwrite=True)

    def test_a_policy_of_another_game_is_refused(self, master):
        with pytest.raises(ts.SetupError, match=r"the opponent '.*' cannot play here: .* shape"):
            ts.evaluate(on_tensordicts(perfect), partial(Stones, 5), opponent=master.out)

    def test_a_resumed_run_finds_its_opponents_folder_from_anywhere(
        self, master, tmp_path, monkeypatch
    ):
        monkeypatch.chdir(master.out.parent)
        ts.train(Stones, opponent=master.out.name, frames=32, out=tmp_path, **TINY)
        monkeypatch.chdir(tmp_path)
        run = ts.train(Stones, resume=True, frames=64, out=tmp_path, eval_episodes=40)
        assert run.by_seat["player_1"]["losses"] == 20


@pytest.mark.parametrize("built_by_hand", [False, True])
def test_a_recurrent_opponent_keeps_its_own_memory_for_one_game(built_by_hand, tmp_path):
    task = "pettingzoo/connect_four"
    if built_by_hand:
        rival = ts.MaskedPolicy(ts.make(task), recurrent="lstm")
    else:
        rival = ts.train(
            task, recurrent="gru", network="mlp", frames=32, out=tmp_path, **TINY
        ).policy
    for weight in rival.parameters():
        torch.nn.init.normal_(weight, std=0.7)
    memory, pieces = rival.memory(), [0]

    def by_act(observation, mask):
        if (count := observation["observation"].sum()) < 2:
            memory.reset()
        pieces.append(count)
        return rival.act(observation, memory=memory)

    def boards(opponent):
        seen = []

        def middle_first(td):
            seen.append(td["player", "observation"].clone())
            order = torch.tensor([1, 3, 5, 7, 6, 4, 2])
            return td.set(("player", "action"), (td["player", "action_mask"] * order).argmax(-1))

        ts.evaluate(middle_first, ts.make(task), opponent=opponent, episodes=3)
        return torch.stack(seen)

    assert boards(rival).equal(boards(by_act))


class TestPool:
    def train(self, out, batches, **options):
        return ts.train(Stones, frames=32 * batches, out=out, **{**TINY, **options})

    def test_it_spreads_its_copies_over_the_run_and_resumes(self, tmp_path):
        history = []

        def note(now):
            history.append(copy.deepcopy(now.policy.state_dict()))

        self.train(tmp_path, 10, opponent="pool", callback=note)
        first = RunFolder(tmp_path).read()["pool"]["copies"][0]
        self.train(tmp_path, 40, resume=True, callback=note)
        copies = RunFolder(tmp_path).read()["pool"]["copies"]
        assert MOST_COPIES / 2 < len(copies) <= MOST_COPIES
        for kept, then in zip(copies, [first, *history[3:39:4]], strict=True):
            assert all(value.equal(then[key]) for key, value in kept.items())

    def test_it_outlasts_a_spell_with_another_opponent(self, tmp_path):
        self.train(tmp_path, 3, opponent="pool")
        with pytest.warns(UserWarning, match="another opponent"):
            self.train(tmp_path, 4, opponent="random", resume=True)
        assert len(RunFolder(tmp_path).read()["pool"]["copies"]) == 3

    def test_a_seed_gives_the_same_run(self, tmp_path):
        one, two = (self.train(tmp_path / name, 4, opponent="pool").policy for name in "ab")
        assert all(value.equal(two.state_dict()[key]) for key, value in one.state_dict().items())

    @pytest.mark.parametrize(
        "options",
        [
            {"recurrent": "gru"},
            {"algorithm": "dqn"},
            {"algorithm": "sac"},
            {"net": torch.nn.LazyLinear(3)},
        ],
    )
    def test_it_takes_any_learner(self, options, tmp_path):
        assert self.train(tmp_path, 3, opponent="pool", **options).illegal_actions == 0


def test_a_resume_asks_for_the_function_again_and_a_load_does_not(tmp_path):
    ts.train(Stones, opponent=take_one, frames=32, out=tmp_path, **TINY)
    assert ts.load(tmp_path).act(Stones.observe(played := _started(), "player_0")) < played.left
    with pytest.raises(ts.RunError, match="your own opponent"):
        ts.train(Stones, resume=True, frames=64, out=tmp_path)
    with pytest.warns(UserWarning, match="another opponent"):
        ts.train(Stones, resume=True, opponent="self", frames=64, out=tmp_path)


def _started():
    (game := Stones()).reset()
    return game


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" Random ", "random"),
        ("MINIMAX", "minimax:2"),
        ("minimax: 4", "minimax:4"),
        ("mcts", "mcts:100"),
    ],
)
def test_a_name_may_be_typed_loosely(typed, name):
    assert spelled(typed) == name


@pytest.mark.parametrize(
    ("opponent", "message"),
    [
        ("minmax", "Did you mean 'minimax'"),
        ("", "unknown opponent"),
        ("minimax:0", "plies of minimax is 0"),
        ("mcts:many", "simulations of mcts is 'many'"),
        ("runs/nowhere", "cannot load the opponent: there is no run"),
        (3, "opponent is 3"),
        (lambda td: td, "two arguments"),
    ],
)
def test_a_wrong_opponent_says_what_is_expected(opponent, message, tmp_path):
    with pytest.raises(ts.TorchSpecsError, match=message):
        ts.evaluate(on_tensordicts(perfect), Stones, opponent=opponent)
    with pytest.raises(ts.TorchSpecsError, match=message):
        ts.train(Stones, opponent=opponent, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("opponent", ["random", "pool"])
def test_an_env_that_is_no_game_refuses_an_opponent(opponent, tmp_path):
    with pytest.raises(ts.SetupError, match="two or more players"):
        ts.train("gym/Taxi-v4", opponent=opponent, out=tmp_path, **TINY)
