from collections import Counter
from functools import partial
from itertools import permutations

import numpy as np
import pettingzoo
import pyspiel
import pytest
import torch
from hypothesis import given, strategies as st
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability

import torchspecs as ts
from tests.games.toys import Stones, on_tensordicts, perfect, take_one
from torchspecs.envs.registry import simulation_of
from torchspecs.games.search.trees import Guide, minimax_moves
from torchspecs.simulators.openspiel.games import SpielGames
from torchspecs.torchrl.policies.base import actor_of

TINY = {"frames": 32, "num_envs": 4, "steps": 8, "hidden": 16, "eval_episodes": 1}


def two_ply_moves(state):
    """Win at once, or else leave no winning reply."""
    legal, me = state.legal_actions(), state.current_player()
    after = {move: state.child(move) for move in legal}
    wins = [move for move in legal if after[move].returns()[me] > 0]
    replies = {move: map(after[move].child, after[move].legal_actions()) for move in legal}
    safe = [move for move in legal if all(one.returns()[me] >= 0 for one in replies[move])]
    return wins or safe or legal


@pytest.fixture(scope="module")
def connect_four():
    return ts.make("pettingzoo/connect_four")


@given(st.lists(st.integers(0, 6), min_size=6, max_size=30))
def test_minimax_finds_all_the_best_moves_in_either_library(connect_four, columns):
    state, td = pyspiel.load_game("connect_four").new_initial_state(), connect_four.reset()
    for column in columns:
        if column in state.legal_actions() and not state.child(column).is_terminal():
            state.apply_action(column)
            td.set(("player", "action"), torch.tensor([column, column]))
            td = connect_four.step_mdp(connect_four.step(td))
    board = connect_four.simulator.unwrapped.board[:]
    for position in (state, simulation_of(connect_four).games().position(0)):
        assert minimax_moves(position, state.legal_actions(), 2) == two_ply_moves(state)
    assert connect_four.simulator.unwrapped.board == board


def test_minimax_breaks_ties_at_random():
    openings = Counter()

    def watch(td):
        for board in td["player", "observation"][:, 1]:
            if board.sum() == 1:
                openings[int(board[..., 1].sum(0).argmax())] += 1
        return td.set(("player", "action"), td["player", "action_mask"].int().argmax(-1))

    ts.evaluate(
        watch,
        ts.make("pettingzoo/connect_four", num_envs=70),
        opponent="minimax:1",
        episodes=70,
        seed=0,
    )
    assert len(openings) == 7


@pytest.mark.parametrize("opponent", ["minimax:9", "mcts:300"])
@pytest.mark.parametrize("kwargs", [{}, {"start": 1}, {"listed": True}])
def test_a_search_plays_your_own_game_well(opponent, kwargs):
    game = partial(Stones, stones=6, **kwargs)
    result = ts.evaluate(on_tensordicts(perfect), game, opponent=opponent, episodes=6, seed=0)
    assert (result.by_seat["player_0"]["wins"], result.by_seat["player_1"]["losses"]) == (3, 3)


@pytest.mark.parametrize("opponent", ["minimax:3", "mcts:20"])
def test_a_search_keeps_to_a_rule(opponent):
    # It would take all three stones, and `Seats` would refuse that.
    env = ts.with_mask(Stones(stones=3), lambda td: torch.tensor([True, True, False]).expand(2, 3))
    assert (
        ts.evaluate(on_tensordicts(perfect_of_two), env, opponent=opponent, episodes=2).win_rate
        == 0.5
    )


def perfect_of_two(observation, mask):
    return int(mask[1])


@pytest.mark.parametrize("opponent", ["minimax:1", "mcts:4"])
def test_a_search_plays_a_game_with_dice(opponent):
    env = ts.make("openspiel/pig", winscore=10, num_envs=2)
    assert ts.evaluate(env.rand_action, env, opponent=opponent, episodes=4).outcomes["games"] == 4


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("openspiel/leduc_poker", "hides information"),
        ("pettingzoo/leduc_holdem", "hides information"),
        ("openspiel/goofspiel", "move at once"),
        (partial(Stones, players=3), "3 players"),
    ],
)
def test_a_search_that_would_cheat_or_err_is_refused(task, message):
    with pytest.raises(ts.SetupError, match=f"the opponent 'mcts:100' cannot search .*{message}"):
        ts.evaluate(lambda td: td, task, opponent="mcts")


def test_a_search_refuses_a_game_whose_only_mask_is_a_rule():
    class Unmasked(Stones):
        def _tell(self):
            self.infos = {agent: {} for agent in self.agents}

    env = ts.with_mask(
        Unmasked(listed=True), lambda td: torch.tensor([True, False, False]).expand(2, 3)
    )
    with pytest.raises(ts.SetupError, match="only a rule"):
        ts.evaluate(on_tensordicts(take_one), env, opponent="minimax")


def test_minimax_tells_positions_apart_that_look_alike():
    class Blind(Stones):
        def observe(self, agent):
            return {**super().observe(agent), "observation": np.zeros(self.stones + 1, np.float32)}

    result = ts.evaluate(
        on_tensordicts(take_one), partial(Blind, 10), opponent="minimax:10", episodes=8
    )
    assert result.win_rate == 0


def test_a_search_refuses_a_game_whose_copies_would_move_the_real_one():
    game = Stones()
    game.moves = {"take": lambda count: setattr(game, "left", game.left - count)}
    with pytest.raises(ts.SetupError, match="'moves' holds a function"):
        ts.evaluate(on_tensordicts(take_one), game, opponent="minimax")


@pytest.mark.parametrize("name", ["chess-v6", "go-v6", "tictactoe-v3"])
def test_a_search_leaves_a_classic_game_as_it_was(name):
    kwargs = {"board_size": 5} if "go" in name else {}
    game = pettingzoo.make("aec", f"classic/{name}", render_mode="rgb_array", **kwargs)
    env = ts.with_mask(game)
    env.rand_step(env.reset())
    before = game.last()[0]
    position = simulation_of(env).games().position(0)
    assert minimax_moves(position, position.legal_actions()[:2], 2)
    assert all((value == before[key]).all() for key, value in game.last()[0].items())


class TestGuidedSearch:
    @pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
    def test_it_lifts_an_untrained_policy(self, algorithm, tmp_path):
        game = partial(Stones, stones=7)
        policy = ts.train(game, algorithm=algorithm, out=tmp_path, **TINY).policy
        result = ts.evaluate(policy, game, opponent=perfect, simulations=100, episodes=2, seed=0)
        assert result.by_seat["player_0"]["wins"] == 1

    def test_the_critic_decides_where_the_end_is_out_of_sight(self, tmp_path):
        # The policy has no opinion, and the critic knows who wins.
        game = partial(Stones, stones=41)
        net, critic = torch.nn.Linear(42, 3), torch.nn.Linear(42, 1)
        policy = ts.train(game, net=net, critic=critic, out=tmp_path, **TINY).policy
        actor_of(policy).critic.scale.moments.zero_()
        with torch.no_grad():
            for weight in (net.weight, net.bias, critic.bias):
                weight.zero_()
            critic.weight[0] = torch.where(torch.arange(42) % 4 == 0, -0.9, 0.9)

        def wins(**options):
            return ts.evaluate(
                policy, game, opponent=perfect, episodes=1, seed=0, **options
            ).win_rate

        assert (wins(), wins(simulations=12)) == (0, 1)

    def test_the_policy_decides_where_the_critic_has_no_opinion(self, tmp_path):
        policy = ts.train("openspiel/connect_four", network="mlp", out=tmp_path, **TINY).policy
        actor, state = (
            actor_of(policy),
            pyspiel.load_game("connect_four").new_initial_state(),
        )
        with torch.no_grad():
            for weight in actor.critic.parameters():
                weight.zero_()
            for column in (1, 5):
                actor.net.net.head[-1].bias.copy_(3 * torch.eye(7)[column])
                assert policy.act(state, simulations=8) == column

    @pytest.mark.parametrize(
        ("task", "options", "simulations", "message"),
        [
            (Stones, {}, 1, "simulations is 1"),
            (Stones, {"recurrent": "gru"}, 8, "recurrent"),
            (Stones, {"central_critic": True}, 8, "cannot guide a search"),
            ("openspiel/kuhn_poker", {}, 8, "hides information"),
            ("gym/CartPole-v1", {}, 8, "game of two players"),
        ],
    )
    def test_what_cannot_be_searched_says_so(self, task, options, simulations, message, tmp_path):
        policy = ts.train(task, out=tmp_path, **TINY, **options).policy
        with pytest.raises(ts.SetupError, match=message):
            ts.evaluate(policy, task, simulations=simulations)

    def test_it_needs_a_critic_and_a_state(self):
        policy = ts.MaskedPolicy(env := ts.with_mask(Stones()))
        with pytest.raises(ts.SetupError, match="trained critic"):
            ts.evaluate(policy, env, simulations=8)
        with pytest.raises(ts.SetupError, match=r"pyspiel\.State"):
            policy.act(np.zeros(10), [1, 1, 1], simulations=8)


class TestExploitability:
    def policy(self, task, std):
        policy = ts.MaskedPolicy(ts.make(task))
        for weight in policy.parameters():
            torch.nn.init.normal_(weight, std=std)
        return policy

    @pytest.mark.parametrize(
        ("game", "known"), [("kuhn_poker", 11 / 24), ("leduc_poker", 2.373611), ("matrix_rps", 0)]
    )
    def test_uniform_play_has_its_known_figure(self, game, known):
        task = f"openspiel/{game}"
        result = ts.evaluate(self.policy(task, 0), task, episodes=2, greedy=False)
        assert result.figures["exploitability"] == pytest.approx(known, abs=1e-6)

    @pytest.mark.parametrize(
        "name", ["kuhn_poker", "kuhn_poker(players=3)", "goofspiel(num_cards=3,imp_info=True)"]
    )
    def test_it_is_that_of_the_policy_in_the_env(self, name):
        policy, real = self.policy(f"openspiel/{name}", 0.3), pyspiel.load_game(name)
        at_once = "goofspiel" in name
        game = pyspiel.convert_to_turn_based(real) if at_once else real
        # What the policy does at each information state, from games in the env.
        env, chances = ts.make(f"openspiel/{name}", num_envs=200, seed=0), {}
        td = env.reset()
        for _ in range(20):
            rows = policy.get_dist(td).probs.double().numpy(force=True)
            for at, player in td["player", "active"].nonzero().tolist():
                name_there = env.simulators[at].state.information_state_string(player)
                chances[player, name_there] = rows[at, player]
            td = env.step_and_maybe_reset(env.rand_action(td))[1]
        mixed, pure = spiel_policy.TabularPolicy(game), spiel_policy.TabularPolicy(game)
        for index, state in enumerate(mixed.states):
            player = state.current_player()
            inner = state.simultaneous_game_state() if at_once else state
            row = chances[player, inner.information_state_string(player)]
            mixed.action_probability_array[index] = row / row.sum()
            pure.action_probability_array[index] = np.arange(len(row)) == row.argmax()
        figures = ts.evaluate(policy, env, episodes=2).figures
        for figure, table in (("exploitability", pure), ("sampled_exploitability", mixed)):
            expected = exploitability.nash_conv(game, table) / game.num_players()
            assert figures[figure] == pytest.approx(expected, abs=1e-5)

    @pytest.mark.parametrize("game", ["tic_tac_toe", "goofspiel", "phantom_ttt"])
    def test_an_open_or_a_large_game_has_none(self, game):
        task = f"openspiel/{game}"
        assert list(ts.evaluate(self.policy(task, 0), task, episodes=1).figures) == ["win_rate"]


def test_a_guide_that_remembers_positions_gives_the_same_answers_with_fewer_calls():
    calls = []

    def value(agent, observation, mask):
        calls.append(agent)
        return float(np.sin(observation["observation"].ravel() @ np.arange(27) ** 2))

    game = pyspiel.load_game("tic_tac_toe")
    guide = Guide(SpielGames(game), None, value)
    positions = [
        game.new_initial_state().child(a).child(b).child(c) for a, b, c in permutations(range(4), 3)
    ]
    expected = list(map(guide.evaluate, positions))
    calls.clear()
    assert list(map(guide.remembering().evaluate, positions)) == expected
    assert len(calls) == len(positions) // 2
