import copy
import pickle

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings, strategies as st
from torchrl.envs import PettingZooWrapper, SerialEnv, StepCounter, TransformedEnv, check_env_specs

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners, TurnRunners
from tests.toys import ring_mask
from torchspecs.simulators.pettingzoo.adapter import PettingZooBatch

pytestmark = pytest.mark.filterwarnings("ignore:.*(PettingZoo in TorchRL|precision lowered)")

CLASSIC = [spec.name for spec in pettingzoo.aec_registry.values() if spec.namespace == "classic"]


def game(name, **kwargs):
    return pettingzoo.make("aec", f"classic/{name}", **kwargs)


def column(td, env, key):
    """An entry of every agent, in the order of the groups."""
    return torch.cat([td[name, key] for name in env.group_map], td.ndim)


@pytest.mark.parametrize("name", CLASSIC)
def test_a_classic_game_plays_as_it_does_in_pettingzoos_own_loop(name):
    options = {"board_size": 5} if name == "go" else {}
    env = ts.make(f"pettingzoo/{name}", seed=3, **options)
    rollout = env.rollout(40, ts.MaskedPolicy(env))
    peer = game(name, **options)
    peer.reset(seed=3)
    agents = [agent for some in env.group_map.values() for agent in some]
    for step in rollout:
        seat = agents.index(peer.agent_selection)
        assert column(step, env, "active").nonzero().flatten().tolist() == [seat]
        seen = peer.last()[0]
        if isinstance(seen, dict):
            assert np.array_equal(column(step, env, "action_mask")[seat], seen["action_mask"])
            seen = seen["observation"]
        assert np.array_equal(column(step, env, "observation")[seat], seen)
        peer.step(int(column(step, env, "action")[seat]))
        paid = column(step["next"], env, "reward").flatten().tolist()
        assert paid == [peer.rewards[agent] for agent in agents]
        assert bool(step["next", "terminated"]) == all(peer.terminations.values())
        assert bool(step["next", "truncated"]) == all(peer.truncations.values())
    assert env.turn_based
    check_env_specs(env)


def test_every_classic_game_is_a_task_with_and_without_its_version():
    names = [
        f"pettingzoo/{spec.name}{suffix}"
        for spec in pettingzoo.aec_registry.values()
        for suffix in ("", f"_v{spec.version}")
        if spec.namespace == "classic"
    ]
    assert len(names) >= 18
    assert set(names) <= set(ts.list_tasks())
    assert ts.action_mask_spec("pettingzoo/chess_v6")["player", "action_mask"].shape == (2, 4672)


def test_a_game_that_needs_another_package_names_it(monkeypatch):
    spec = pettingzoo.EnvSpec("atari/absent-v1", entry_point="no_such_emulator:env")
    monkeypatch.setitem(pettingzoo.aec_registry, spec.id, spec)
    with pytest.raises(ts.MissingExtraError, match=r"no_such_emulator.*pettingzoo\[atari\]"):
        ts.make("pettingzoo/absent")


def test_an_option_that_the_game_lacks_is_named():
    with pytest.raises(ts.SetupError, match="board_sise"):
        ts.make("pettingzoo/go", board_sise=9)


def test_the_loser_is_paid_on_the_winners_move():
    env = ts.make("pettingzoo/connect_four")
    td = env.reset()
    for move in [0, 1, 0, 1, 0, 1, 0]:
        stepped = env.step(td.set(("player", "action"), torch.tensor([move, move])))
        td = env.step_mdp(stepped)
    assert stepped["player", "active"].tolist() == [True, False]
    assert stepped["next", "player", "reward"].flatten().tolist() == [1, -1]
    assert stepped["next", "terminated"].all()
    assert not stepped["next", "player", "active"].any()
    assert stepped["next", "player", "observation"].sum((1, 2, 3)).tolist() == [7, 7]


def test_only_the_player_on_turn_is_held_to_its_mask():
    env = ts.make("pettingzoo/tictactoe")
    td = env.step_mdp(env.step(env.reset().set(("player", "action"), torch.tensor([4, -7]))))
    with pytest.raises(ts.IllegalActionError, match="agent 1 took action 4"):
        env.step(td.set(("player", "action"), torch.tensor([0, 4])))


def test_an_ignored_illegal_move_loses_the_game():
    env = ts.make("pettingzoo/tictactoe", on_illegal="ignore")
    rollout = env.rollout(9, lambda td: td.set(("player", "action"), torch.tensor([4, 4])))
    assert rollout["next", "player", "reward"].squeeze(-1).tolist() == [[0, 0], [0, -1]]


@pytest.mark.parametrize("name", ["tictactoe", "leduc_holdem", "hanabi"])
def test_a_batch_is_seeded_and_resets_only_its_finished_games(name):
    def play(seed):
        torch.manual_seed(0)
        env = ts.make(f"pettingzoo/{name}", num_envs=4, seed=seed)
        return env.rollout(30, break_when_any_done=False)

    rollout = play(2**32 - 1)
    assert (rollout == play(2**32 - 1)).all()
    done = rollout["next", "done"][:, :-1, 0]
    assert (done.any(0) & ~done.all(0)).any()
    for key in ("observation", "action_mask", "active"):
        after, then = rollout["next", "player", key][:, :-1], rollout["player", key][:, 1:]
        assert after[~done].equal(then[~done])
    assert (rollout["player", "active"].sum(-1) == 1).all()
    assert not rollout["player", "done"].any()
    if name != "tictactoe":
        assert not rollout["player", "observation"].equal(play(1)["player", "observation"])


def test_a_batch_can_play_until_its_last_game_ends():
    env = ts.make("pettingzoo/tictactoe", num_envs=8)
    rollout = env.rollout(20, break_when_any_done=False, break_when_all_done=True)
    assert rollout["next", "done"].any(1).all()
    assert rollout.shape[1] <= 9


@pytest.mark.parametrize("name", ["connect_four", "texas_holdem", "hanabi", "rps"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_plays_on_from_the_same_position(name, duplicate):
    env = ts.make(f"pettingzoo/{name}", num_envs=2, seed=0)
    td = env.reset()
    for _ in range(3):
        _, td = env.step_and_maybe_reset(env.rand_action(td))
    twin, td = duplicate(env), env.rand_action(td)
    assert (env.step(td.clone()) == twin.step(td.clone())).all()


def test_a_game_renders_and_then_still_pickles():
    env = ts.make("pettingzoo/connect_four", num_envs=2, render_mode="rgb_array")
    env.rollout(3)
    picture = env.render()
    assert picture.shape[-1] == 3
    assert np.array_equal(pickle.loads(pickle.dumps(env)).render(), picture)


def raw(simulator):
    return ts.with_mask(simulator)


def wrapped(simulator):
    return ts.with_mask(PettingZooWrapper(simulator, use_mask=True, done_on_any=False))


@pytest.mark.parametrize("source", ["observation", "info"])
@pytest.mark.parametrize("build", [raw, wrapped])
def test_parallel_agents_go_out_one_by_one(build, source):
    env = build(ParallelRunners(source=source))
    rollout = env.rollout(10)
    last = rollout["next"][-1]
    assert not env.turn_based
    assert rollout["runner", "active"].sum(0).tolist() == [1, 3, 4]
    assert rollout["next", "runner", "reward"].sum(0).flatten().tolist() == [1, 3, 4]
    assert rollout["next", "runner", "done"].sum(0).flatten().tolist() == [4, 2, 1]
    assert last["runner", "terminated"].flatten().tolist() == [True, True, False]
    assert last["truncated"]
    assert not last["terminated"]
    assert last["runner", "active"].tolist() == [False, False, True]
    assert last["runner", "action_mask"][2].tolist() == ring_mask(4).tolist()
    check_env_specs(env)


@pytest.mark.parametrize("source", ["observation", "info"])
@pytest.mark.parametrize("build", [raw, wrapped])
def test_turns_pass_over_agents_that_are_out(build, source):
    env = build(TurnRunners(source=source))
    rollout = env.rollout(20)
    active = column(rollout, env, "active")
    assert active.nonzero()[:, 1].tolist() == [0, 1, 2, 1, 2, 1, 2, 2]
    assert column(rollout["next"], env, "reward").sum(0).flatten().tolist() == [0, 3, 4]
    moves = column(rollout, env, "observation") if build is raw or source == "info" else None
    expected = [ring_mask(count).tolist() for count in [0, 0, 0, 1, 1, 2, 2, 3]]
    assert column(rollout, env, "action_mask")[active].tolist() == expected
    assert column(rollout, env, "action_mask")[~active].any(-1).all()
    assert moves is None or moves[active].flatten().tolist() == [0, 0, 0, 1, 1, 2, 2, 3]
    assert column(rollout["next"][-1], env, "action_mask")[2].tolist() == ring_mask(4).tolist()
    assert rollout["next", "truncated"][-1]


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from([ParallelRunners, TurnRunners]),
    st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=1, max_size=3),
)
def test_a_batch_equals_its_envs_run_alone(kind, lives):
    def lowest(td):
        return td.set(("runner", "action"), td["runner", "action_mask"].byte().argmax(-1))

    batch = ts.with_mask(PettingZooBatch([kind(own) for own in lives]))
    together = batch.rollout(14, lowest, break_when_any_done=False)
    for index, own in enumerate(lives):
        alone = ts.with_mask(kind(own)).rollout(14, lowest, break_when_any_done=False)
        assert (together[index] == alone).all()


@pytest.mark.parametrize("kind", [ParallelRunners, TurnRunners])
def test_a_mask_that_is_missing_on_reset_is_an_error(kind):
    with pytest.raises(ts.SetupError, match="on step but not on reset"):
        ts.with_mask(kind(source="step only")).rollout(10)


def test_a_rule_may_leave_nothing_to_a_waiting_agent_but_not_to_the_one_on_turn():
    ts.make(
        "pettingzoo/tictactoe", rule=lambda td: td["player", "active"][:, None].expand(2, 9)
    ).rollout(9)
    with pytest.raises(ts.NoLegalActionError, match="group 'player', agent 0"):
        ts.make("pettingzoo/tictactoe", rule=lambda td: [False] * 9).reset()


def test_a_rule_that_leaves_a_retired_agent_nothing_keeps_its_own_mask():
    def living_only(td):
        return td["runner", "action_mask"] & td["runner", "active"].unsqueeze(-1)

    plain, ruled = (
        ts.with_mask(ParallelRunners(lives=(2, 4)), rule).rollout(10)["runner"]
        for rule in (None, living_only)
    )
    retired = ~ruled["active"]
    assert retired.sum() == 2
    assert torch.equal(ruled["action_mask"][retired], plain["action_mask"][retired])


def test_an_agent_that_joins_late_is_inactive_until_then():
    class Late(ParallelRunners):
        def reset(self, seed=None, options=None):
            self._start()
            self.agents = self.agents[:1]
            return self._report(self.agents)

        def step(self, actions):
            seen, rewards, ended, cut, infos = super().step(actions)
            if self.moves["runner_0"] == 2 and not self.moves["runner_1"]:
                self.agents = [*self.agents, "runner_1"]
                seen, infos = self._report(self.agents)
            return seen, rewards, ended, cut, infos

    rollout = ts.with_mask(Late(lives=(3, 2))).rollout(10)
    assert rollout["runner", "active"].T.int().tolist() == [[1, 1, 1, 0], [0, 0, 1, 1]]
    assert rollout["next", "runner", "done"][:, 1, 0].tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        (["cat_0", "mouse_0", "cat_1"], {"cat": ["cat_0", "cat_1"], "mouse": ["mouse_0"]}),
        (["guard", "thief", "dog"], {"agents": ["guard", "thief", "dog"]}),
        ([0, 1, 2], {"agents": [0, 1, 2]}),
    ],
)
def test_agents_are_grouped_by_role(names, groups):
    env = ts.with_mask(ParallelRunners(names=names))
    assert env.group_map == groups
    assert len(env.rollout(10)) == 4


def test_agents_with_unequal_or_continuous_spaces_get_groups_of_their_own():
    class Mixed(ParallelRunners):
        def action_space(self, agent):
            return spaces.Box(-1, 1, (2,)) if agent == "runner_0" else spaces.Discrete(4)

    env = ts.with_mask(Mixed(lives=(2, 2), source=None))
    rollout = env.rollout(5, ts.MaskedPolicy(env))
    assert rollout["runner_0", "action"].shape == (2, 1, 2)
    assert list(ts.action_mask_spec(env).keys(True, True)) == [("runner_1", "action_mask")]


def test_a_game_that_never_retires_its_dead_is_an_error():
    class Haunted(TurnRunners):
        def _was_dead_step(self, action):
            pass

    with pytest.raises(ts.SimulatorError, match="_was_dead_step"):
        ts.with_mask(Haunted()).rollout(5)


@pytest.mark.parametrize("categorical", [True, False])
def test_torchrls_wrapper_keeps_its_groups_keys_and_encoding(categorical):
    theirs = PettingZooWrapper(game("tictactoe"), use_mask=True, categorical_actions=categorical)
    keys = set(theirs.observation_spec.keys(True, True))
    env = ts.with_mask(ts.with_mask(TransformedEnv(theirs, StepCounter())))
    check_env_specs(env)
    rollout = pickle.loads(pickle.dumps(env)).rollout(9, ts.MaskedPolicy(env))
    assert set(theirs.observation_spec.keys(True, True)) == keys
    gained = set(env.observation_spec.keys(True, True)) - keys
    assert gained == {("player_1", "active"), ("player_2", "active"), "step_count"}
    assert rollout["player_1", "action"].ndim == (2 if categorical else 3)
    active = column(rollout, env, "active")
    assert active.nonzero()[:4, 1].tolist() == [0, 1, 0, 1]
    assert column(rollout, env, "action_mask")[active].sum(-1)[:4].tolist() == [9, 8, 7, 6]


def test_a_subclass_of_torchrls_wrapper_keeps_its_own_methods():
    class Generous(PettingZooWrapper):
        def _step(self, tensordict):
            return super()._step(tensordict).set(("runner", "reward"), torch.full((3, 1), 7.0))

    env = pickle.loads(pickle.dumps(ts.with_mask(Generous(ParallelRunners(), use_mask=True))))
    assert (env.rollout(1)["next", "runner", "reward"] == 7).all()


def test_a_serial_env_of_torchrls_wrappers_says_who_acts():
    env = ts.with_mask(SerialEnv(2, lambda: PettingZooWrapper(game("tictactoe"), use_mask=True)))
    rollout = env.rollout(15, break_when_any_done=False)
    assert (rollout["player_1", "active"] ^ rollout["player_2", "active"]).all()


def test_an_ignored_illegal_move_is_judged_by_the_current_mask_after_a_look_at_the_game():
    env = ts.make("pettingzoo/tictactoe", on_illegal="ignore")
    td = env.reset()
    env.simulator.last()
    for _ in range(2):
        td = env.step(td.set(("player", "action"), torch.tensor([4, 4])))["next"]
    assert td["player", "reward"].flatten().tolist() == [0, -1]
