import copy
import pickle

import numpy as np
import pyspiel
import pytest
import torch
from torchrl.envs import check_env_specs

import torchspecs as ts
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.policies.base import actor_of

GAMES = ["tic_tac_toe", "connect_four", "othello", "backgammon", "leduc_poker", "goofspiel"]
MASK, ACTIVE = ("player", "action_mask"), ("player", "active")


@pytest.mark.parametrize("name", [*GAMES, "kuhn_poker(players=3)", "oshi_zumo", "laser_tag"])
def test_each_step_shows_the_games_own_state(name):
    env = ts.make(f"openspiel/{name}", num_envs=2, seed=0)
    check_env_specs(env)
    td, returns = env.reset(), np.zeros(env.full_reward_spec["player", "reward"].shape[:2])
    hidden = "poker" in name
    for _ in range(150):
        states = [match.state for match in env.simulators]
        for at, state in enumerate(states):
            assert not state.is_chance_node()
            for player in range(state.num_players()):
                legal = state.legal_actions(player)
                assert td[ACTIVE][at, player] == bool(legal)
                if legal:
                    seen = state.information_state_tensor if hidden else state.observation_tensor
                    assert td["player", "observation"][at, player].flatten().tolist() == seen(
                        player
                    )
                    assert td[MASK][at, player].nonzero().flatten().tolist() == legal
                    assert td["player", "seat"][at, player] == player
        following = env.rand_step(td)["next"]
        returns += following["player", "reward"][..., 0].numpy()
        assert returns.tolist() == [state.returns() for state in states]
        assert following["done"].flatten().tolist() == [state.is_terminal() for state in states]
        returns[following["done"].flatten().numpy()] = 0
        td = env.maybe_reset(env.step_mdp(td))


@pytest.mark.parametrize("name", GAMES)
def test_each_game_trains_and_is_scored_by_seat(name, tmp_path):
    options = {"num_envs": 4, "steps": 16, "hidden": 16, "eval_episodes": 4, "epochs": 1}
    run = ts.train(f"openspiel/{name}", frames=64, out=tmp_path, **options)
    assert (run.illegal_actions, run.mask_source) == (0, "legal_actions()")
    assert {seat: each["games"] for seat, each in run.by_seat.items()} == {
        "player_0": 2,
        "player_1": 2,
    }
    assert ("exploitability" in run.figures) == (name == "leduc_poker")


def test_chance_moves_follow_their_probabilities():
    boards = ts.make("openspiel/2048", num_envs=1000, seed=0).reset()["observation"]
    assert (boards == 4).sum() / (boards > 0).sum() == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("name", ["backgammon", "negotiation"])
def test_a_seed_decides_the_deals_and_the_envs_differ(name):
    def seen(seed):
        env = ts.make(f"openspiel/{name}", num_envs=6, seed=seed)
        return env.reset()["player", "observation"].flatten(1)

    assert seen(1).equal(seen(1))
    assert not seen(1).equal(seen(2))
    assert len(seen(1).unique(dim=0)) > 1


def test_a_player_does_not_see_the_other_card():
    env = ts.make("openspiel/kuhn_poker", num_envs=60, seed=0)
    seen = env.reset()["player", "observation"][:, 0]
    assert len({tuple(match.state.history()) for match in env.simulators}) == 6
    assert len(seen.unique(dim=0)) == 3


@pytest.mark.parametrize(
    ("task", "kwargs", "actions"),
    [
        ("goofspiel", {"num_cards": 4}, 4),
        ("goofspiel", {"num_cards": np.int64(4)}, 4),
        ("goofspiel(num_cards=5, imp_info=True)", {}, 5),
        ("go", {"board_size": 5.0, "komi": 7}, 26),
        ("nim", {"pile_sizes": 5}, 6),
        ("misere", {"game": "connect_four(columns=5)"}, 5),
    ],
)
def test_parameters_reach_the_game(task, kwargs, actions):
    assert ts.make(f"openspiel/{task}", **kwargs).reset()[MASK].shape == (2, actions)


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("goofspiel", {"num_card": 4}, "Did you mean 'num_cards'"),
        ("goofspiel", {"num_cards": 2.5}, "Expected type: kInt"),
        ("goofspiel(num_cards=4", {}, "could not load"),
        ("tictactoe", {}, "Did you mean 'openspiel/tic_tac_toe'"),
        ("mfg_garnet", {}, "mean-field"),
        ("cribbage", {}, "only text"),
    ],
)
def test_a_game_that_cannot_be_built_says_why(task, kwargs, message):
    with pytest.raises(ts.TorchSpecsError, match=message):
        ts.make(f"openspiel/{task}", **kwargs)


def test_a_game_of_one_player_is_a_single_agent():
    env = ts.with_mask(pyspiel.load_game("cliff_walking"))
    steps = env.rollout(5)
    assert steps["next", "reward"].sum() == env.simulator.state.returns()[0] < 0
    assert ts.evaluate(ts.MaskedPolicy(env), env, episodes=2).win_rate is None


def test_a_gif_is_refused_with_the_way_to_watch(tmp_path):
    env = ts.make("openspiel/tic_tac_toe")
    with pytest.raises(ts.SetupError, match="torchspecs play"):
        ts.evaluate(ts.MaskedPolicy(env), env, gif=tmp_path / "game.gif")


def test_a_factory_may_return_a_game(tmp_path):
    run = ts.train(
        lambda: pyspiel.load_game("nim"), frames=64, num_envs=4, eval_episodes=4, out=tmp_path
    )
    assert run.outcomes["games"] == 4


def test_an_illegal_move_never_reaches_openspiel():
    env = ts.make("openspiel/tic_tac_toe", on_illegal="ignore")
    td = env.step_mdp(env.step(env.reset().set(("player", "action"), torch.tensor([4, 4]))))
    with pytest.raises(ts.IllegalActionError, match=r"player 1 of tic_tac_toe.* took action 4"):
        env.step(td.set(("player", "action"), torch.tensor([4, 4])))
    assert env.simulator.state.history() == [4]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_from_the_same_position(clone):
    env = ts.make("openspiel/backgammon", seed=0)
    td = env.rand_action(env.step_mdp(env.rand_step(env.reset())))
    other = clone(env)
    assert (other.step(td.clone()) == env.step(td.clone())).all()


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    options = {"num_envs": 4, "steps": 16, "hidden": 16, "eval_episodes": 1}
    out = tmp_path_factory.mktemp("run")
    return ts.load(ts.train("openspiel/connect_four", frames=64, out=out, **options).out)


class TestActOnAState:
    def test_it_is_the_move_and_the_value_in_the_env(self, policy):
        env = ts.make("openspiel/connect_four", seed=0)
        td = env.reset()
        while not td["done"]:
            state, seat = env.simulator.state, env.simulator.state.current_player()
            logits = policy.get_dist(td).logits
            assert policy.act(state) == logits[seat].argmax()
            actor = actor_of(policy)
            assert policy.value(state) == pytest.approx(
                actor.critic(actor, as_batch(td))[seat].item(), abs=1e-5
            )
            td = env.step_mdp(env.rand_step(td))

    def test_a_mask_narrows_the_legal_moves(self, policy):
        state = pyspiel.load_game("connect_four").new_initial_state()
        for _ in range(6):
            state.apply_action(0)
        for simulations in (None, 8):
            assert policy.act(state, [1, 0, 0, 0, 0, 1, 0], simulations=simulations) == 5

    def test_a_mask_that_leaves_nothing_is_refused(self, policy):
        state = pyspiel.load_game("connect_four").new_initial_state()
        for simulations in (None, 8):
            with pytest.raises(ts.NoLegalActionError):
                policy.act(state, [0] * 7, simulations=simulations)

    def test_the_rule_of_its_training_is_asked_for(self):
        env = ts.make("openspiel/tic_tac_toe", rule=lambda td: torch.arange(9).expand(2, 9) != 4)
        policy, state = ts.MaskedPolicy(env), env.simulator.game.new_initial_state()
        with pytest.raises(ts.SetupError, match="trained under the env's rule"):
            policy.act(state)
        assert policy.act(state, np.arange(9) == 2) == 2

    def test_the_tensor_alone_is_refused_by_name(self, policy):
        with pytest.raises(ts.TorchSpecsError, match="seat"):
            policy.act(np.zeros((3, 6, 7)), [1] * 7)

    @pytest.mark.parametrize(
        ("game", "message"), [("leduc_poker", "chance moves next"), ("matrix_rps", "at once")]
    )
    def test_a_state_with_no_single_mover_is_refused(self, policy, game, message):
        with pytest.raises(ts.SetupError, match=message):
            policy.act(pyspiel.load_game(game).new_initial_state())
