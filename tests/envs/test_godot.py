import copy
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torchrl.envs import RewardSum, StepCounter, TransformedEnv, check_env_specs

import torchspecs as ts
from tests import godot_game
from tests.godot_game import SPACES, Controller, Game

STAND_IN = [sys.executable, Path(godot_game.__file__)]


def connect(agents, tamper=None):
    game = Game(agents, tamper)
    return ts.GodotEnv(port=game.start(), timeout=20), game


def controllers(space="10+5", lengths=(2, 3, 5), **options):
    return [Controller(space, length, seed, **options) for seed, length in enumerate(lengths)]


@pytest.mark.parametrize("space", SPACES)
def test_random_and_policy_actions_are_legal_in_the_game(space):
    raw, game = connect(controllers(space, image=True))
    env = ts.with_mask(raw)
    check_env_specs(env)
    env.rollout(20, break_when_any_done=False)
    env.rollout(20, ts.MaskedPolicy(env), break_when_any_done=False)
    assert raw.call("illegal_count") == [0, 0, 0]
    assert len(game.agents[0].actions) > 40


def test_without_with_mask_the_game_sees_illegal_actions():
    raw, _ = connect(controllers())
    raw.rollout(20, break_when_any_done=False)
    assert min(raw.call("illegal_count")) > 0


def test_actions_and_mask_keep_the_order_of_declaration():
    raw, game = connect(controllers())
    env = ts.with_mask(raw)
    assert ts.ActionSpec.of(env.full_action_spec).discrete_branches == (10, 5)
    td = env.rand_action(env.reset())
    assert td["action_mask"].tolist() == [
        a.allowed["turn"] + a.allowed["item"] for a in game.agents
    ]
    env.step(td)
    assert [agent.actions[-1]["turn"] for agent in game.agents] == td["action", "turn"].tolist()
    assert [agent.actions[-1]["item"] for agent in game.agents] == td["action", "item"].tolist()


def test_a_discrete_action_arrives_as_an_int_and_a_continuous_one_as_a_list():
    raw, game = connect(controllers("1c+10", [3]))
    td = raw.reset().update({"action": {"throttle": [[0.25]], "gear": [7]}})
    raw.step(td)
    assert repr(game.agents[0].actions) == "[{'throttle': [0.25], 'gear': 7}]"


def test_an_illegal_action_never_reaches_the_game():
    raw, game = connect(controllers())
    env = ts.with_mask(raw)
    td = env.rand_action(env.reset())
    td["action", "turn"][1] = game.agents[1].allowed["turn"].index(False)
    with pytest.raises(ts.IllegalActionError, match=r"env 1 took action . in branch 0 \('turn'\)"):
        env.step(td)
    assert not game.agents[1].actions


def test_an_action_that_is_nan_never_reaches_the_game():
    raw, game = connect(controllers("2+2c"))
    td = raw.rand_action(raw.reset())
    td["action", "aim"][0, 0] = torch.nan
    with pytest.raises(ts.IllegalActionError, match="'aim' is not finite"):
        raw.step(td)
    assert not game.agents[0].actions


@settings(max_examples=6)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_agents_finish_on_their_own_and_nobody_else_is_reset(lengths):
    raw, game = connect(controllers(lengths=lengths))
    data = TransformedEnv(ts.with_mask(raw), RewardSum()).rollout(11, break_when_any_done=False)
    for row, (length, agent) in enumerate(zip(lengths, game.agents, strict=True)):
        ends = [(step + 1) % length == 0 for step in range(11)]
        assert data["next", "terminated"][row, :, 0].tolist() == ends
        assert (data["obs"][row, :, 2] * 8).tolist() == [step % length for step in range(11)]
        rewards = data["next", "reward"][row, length : 2 * length]
        assert data["next", "episode_reward"][row, 2 * length - 1] == rewards.sum()
        # One on connecting and one for the rollout; if all end at once, one to find out why.
        assert (agent.resets, agent.illegal) == (2 + (max(lengths) == 1), 0)
    assert not data["done"].any()
    assert torch.equal(data["action_mask"][:, 1:], data["next", "action_mask"][:, :-1])


def test_the_reward_is_the_one_that_the_game_paid():
    raw, game = connect(controllers())
    td = raw.reset()
    turns, items = ([agent.best(name) for agent in game.agents] for name in ("turn", "item"))
    turns[1] = items[2] = turns[2] = 4
    td.update({"action": {"turn": turns, "item": items}})
    assert raw.step(td)["next", "reward"].tolist() == [[1.0], [0.5], [0.0]]


def test_what_the_protocol_cannot_do_for_some_agents_is_refused():
    raw, _ = connect(controllers(lengths=(2, 9)))
    with pytest.raises(ts.SetupError, match="resets all or none"):
        TransformedEnv(raw, StepCounter(3)).rollout(9, break_when_any_done=False)
    with pytest.raises(ts.SetupError, match="moves all of them"):
        raw.rollout(9, break_when_any_done=False, break_when_all_done=True)


def test_a_step_limit_for_all_agents_resets_the_game():
    raw, game = connect(controllers(lengths=(9, 9)))
    TransformedEnv(raw, StepCounter(3)).rollout(5, break_when_any_done=False)
    assert [(agent.resets, agent.steps) for agent in game.agents] == [(3, 2), (3, 2)]


def test_an_image_arrives_as_bytes_with_its_channels_last():
    raw, _ = connect(controllers(image=True))
    expected = torch.arange(60, dtype=torch.uint8).reshape(4, 5, 3).expand(3, -1, -1, -1)
    torch.testing.assert_close(raw.reset()["camera_2d"], expected)


def test_policy_names_become_groups_whose_agents_finish_on_their_own():
    agents = [Controller("10+5", 2), Controller("2+2c", 3, 1), Controller("10+5", 4, 2)]
    agents[1].policy_name = "pilot"
    raw, _ = connect(agents)
    env = ts.with_mask(raw)
    check_env_specs(env)
    data = env.rollout(6, ts.MaskedPolicy(env))
    assert data["next", "shared_policy", "done"].sum(0).flatten().tolist() == [3, 1]
    assert data["next", "pilot", "done"].flatten().tolist() == [False, False, True] * 2
    assert data["pilot", "action", "jump"][:, 0].tolist() == [
        action["jump"] for action in agents[1].actions[-6:]
    ]
    assert not data["next", "done"].any()
    assert raw.call("illegal_count") == [0, 0, 0]


@pytest.mark.parametrize("name", ["shared_policy", "pilot"])
def test_an_empty_mask_that_comes_with_done_is_never_acted_on(name):
    def stale(game, reply):
        if reply.get("done", [False])[0]:
            reply["obs"][0]["action_mask"] = [0] * 15

    agents = controllers()
    agents[0].policy_name = name
    with pytest.raises(ts.NoLegalActionError):
        ts.with_mask(connect(agents, stale)[0]).rollout(4, break_when_any_done=False)
    assert len(agents[0].actions) == 2


def test_agents_of_one_policy_name_with_unequal_actions_are_told_to_split():
    with pytest.raises(ts.SpecError, match=r"agents 0 and 1 .* action spaces differ.*policy_name"):
        connect([Controller("10+5"), Controller("2+2c")])


def undeclared(game, reply):
    for space in reply.get("observation_space", []):
        del space["action_mask"]


def older_plugin(game, reply):
    reply.pop("info", None)
    if reply["type"] == "env_info":
        del reply["agent_policy_names"]
        reply.update({name: reply[name][0] for name in ("observation_space", "action_space")})


def floats_for_ints(game, reply):
    if reply["type"] == "env_info":
        reply["n_agents"] = 3.0
        for seen, done in zip(reply["observation_space"], reply["action_space"], strict=True):
            seen["obs"], done["turn"]["size"] = {"size": [3.0], "space": "Box"}, 10.0


def mask_as(form):
    def tamper(game, reply):
        for obs, agent in zip(reply.get("obs", []), game.agents, strict=False):
            obs["action_mask"] = form(agent.allowed)

    return tamper


@pytest.mark.parametrize(
    "tamper",
    [
        undeclared,
        older_plugin,
        floats_for_ints,
        mask_as(lambda allowed: allowed["turn"] + allowed["item"]),
        mask_as(lambda allowed: list(allowed.values())),
        mask_as(lambda allowed: dict(reversed(allowed.items()))),
    ],
)
def test_other_spellings_of_a_game_give_the_same_data(tamper):
    clean, other = (connect(controllers(), change)[0].reset() for change in (None, tamper))
    assert (clean == other).all()
    assert other["action_mask"].dtype == torch.bool


def test_a_game_without_a_mask_takes_a_rule():
    def unmasked(game, reply):
        for entries in reply.get("obs", []) + reply.get("observation_space", []):
            del entries["action_mask"]

    raw, game = connect(controllers("1c+10"), unmasked)
    assert "action_mask" not in raw.reset().keys()
    ts.with_mask(raw, lambda td: torch.arange(10) == 6).rollout(4, break_when_any_done=False)
    assert [action["gear"] for action in game.agents[0].actions] == [6] * 4


def test_a_discrete_observation_is_a_category_and_a_2d_vector_is_no_image():
    def more(game, reply):
        for space in reply.get("observation_space", []):
            space["room"] = {"size": 4, "space": "discrete"}
            space["place_2d"] = {"size": [2], "space": "box"}
        for obs in reply.get("obs", []):
            obs.update(room=3.0, place_2d=[0.5, -7])

    raw, _ = connect(controllers(), more)
    check_env_specs(raw)
    td = raw.reset()
    assert (raw.observation_spec["room"].n, td["room"].tolist()) == (4, [3, 3, 3])
    assert td["place_2d"][0].tolist() == [0.5, -7]


def test_an_observation_that_is_not_declared_gets_a_warning():
    def extra(game, reply):
        for obs in reply.get("obs", []):
            obs["health"] = [1.0]

    with pytest.warns(UserWarning, match=r"\['health'\], which training leaves out"):
        connect(controllers(), extra)


def test_closing_tells_the_game_to_quit_once():
    raw, game = connect(controllers())
    ts.with_mask(raw).close()
    raw.close()
    game.thread.join(5)
    assert [m["type"] for m in game.received] == ["handshake", "env_info", "reset", "close"]
    with pytest.raises(ts.SimulatorError, match="is closed"):
        raw.reset()


def test_a_copy_is_refused_but_a_policy_copies():
    env = ts.with_mask(connect(controllers())[0])
    with pytest.raises(ts.SetupError, match="cannot be copied"):
        copy.deepcopy(env)
    assert ("action", "turn") in copy.deepcopy(ts.MaskedPolicy(env))(env.reset()).keys(True)


def test_a_started_game_follows_its_seed():
    masks = []
    for seed in (1, 1, 2):
        env = ts.GodotEnv([*STAND_IN, "--agents=2"], seed=seed)
        masks.append(env.reset()["action_mask"].tolist())
        env.close()
    assert masks[0] == masks[1] != masks[2]


def test_a_game_in_the_working_folder_starts_by_name_and_ends_on_close(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = Path("my game.x86_64")
    script.write_text(f'#!/bin/sh\necho $$ "$@" > seen\nexec "{STAND_IN[0]}" "{STAND_IN[1]}" "$@"')
    script.chmod(0o755)
    ts.GodotEnv("my game.x86_64").close()
    pid, *arguments = Path("seen").read_text().split()
    assert arguments[:3] == ["--headless", "--disable-render-loop", "--env_seed=0"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
