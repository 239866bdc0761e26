"""What engines, plugins and games do beside the protocol: sorted keys, resets, and names."""

import json

import pytest
import torch
from hypothesis import given, settings, strategies as st

import torchspecs as ts
from tests.godot_game import Controller, Game, framed
from torchspecs.observations.selection import BOOKKEEPING, MISSIONS


def connect(agents, tamper=None):
    game = Game(agents, tamper)
    return ts.GodotEnv(port=game.start(), timeout=20), game


def with_actions(**space):
    agent = Controller()
    agent.space = {name: (n, "discrete") if n else (1, "continuous") for name, n in space.items()}
    agent.deal()
    return agent


def sending(form, *, sort):
    def tamper(game, reply):
        for obs, agent in zip(reply.get("obs", []), game.agents, strict=False):
            obs["action_mask"] = form(agent.allowed)
        return framed(json.dumps(reply, sort_keys=sort).encode())

    return tamper


def flat(allowed):
    return [x for row in allowed.values() for x in row]


def lists(allowed):
    return list(allowed.values())


def test_lists_whose_lengths_show_a_wrong_order_are_refused_with_the_way_out():
    with pytest.raises(ts.MaskShapeError, match="dict of masks by action name"):
        connect([with_actions(turn=4, item=3)], sending(lists, sort=True))


@pytest.mark.parametrize(
    ("space", "form", "sort"),
    [
        ({"turn": 4, "item": 4}, dict, True),
        ({"item": 3, "turn": 4}, lists, True),
        ({"turn": 4, "aim": 0}, flat, True),
        ({"item": 3, "turn": 4}, flat, False),
        ({"turn": 4, "item": 3}, flat, False),
    ],
)
@pytest.mark.filterwarnings("error::torchspecs.MaskWarning")
def test_a_mask_whose_order_is_certain_is_obeyed_without_a_warning(space, form, sort):
    raw, _ = connect([with_actions(**space)], sending(form, sort=sort))
    ts.with_mask(raw).rollout(30, break_when_any_done=False)
    assert raw.call("illegal_count") == [0]


class Steady(Controller):
    """Each step pays 1. With `sets_done`, a reset from outside is a lost game, which costs 5."""

    def __init__(self, length, sets_done, policy_name="shared_policy"):
        super().__init__(length=length, seed=length)
        self.sets_done, self.policy_name = sets_done, policy_name

    def reset(self):
        if self.resets and self.sets_done and self.steps != self.length:
            self.done, self.reward = True, self.reward - 5
        super().reset()

    def set_action(self, action):
        done, reward = self.done, self.reward
        super().set_action(action)
        self.done, self.reward = self.done or done, reward + 1


def returns(rewards, dones):
    totals = rewards.flatten().cumsum(0)[dones.flatten()]
    return totals.diff(prepend=torch.zeros(1)).tolist()


@settings(max_examples=12)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.booleans())
def test_every_episode_has_its_true_return_after_each_reset(lengths, sets_done):
    raw, _ = connect([Steady(length, sets_done) for length in lengths])
    env = ts.with_mask(raw)
    for rollout in range(2):
        data = env.rollout(7, break_when_any_done=False)["next"]
        steps = 7 - (sets_done and not rollout)  # The first step of all is taken again.
        for own, length in zip(data, lengths, strict=True):
            assert returns(own["reward"], own["done"]) == [length] * (steps // length)
    assert not any(raw.call("illegal_count"))


@pytest.mark.parametrize(("length", "sets_done"), [(3, True), (1, False)])
def test_a_group_that_ends_at_once_leaves_the_returns_of_other_groups_true(length, sets_done):
    raw, _ = connect([Steady(length, sets_done, "pilot"), Steady(2, False, "gunner")])
    data = ts.with_mask(raw).rollout(7)["next"]
    assert set(returns(data["pilot", "reward"], data["pilot", "done"])) == {length}
    assert returns(data["gunner", "reward"], data["gunner", "done"]) == [2, 2, 2]
    assert raw.call("illegal_count") == [0, 0]


def test_evaluation_does_not_count_the_ending_that_a_reset_leaves():
    env = ts.with_mask(connect([Steady(10, True) for _ in range(4)])[0])
    assert ts.evaluate(ts.MaskedPolicy(env), env, episodes=8).mean_return == 10


def test_a_game_with_ordinary_resets_is_never_called():
    raw, game = connect([Steady(1, False), Steady(2, False)])
    raw.rollout(4, break_when_any_done=False)
    assert "call" not in {message["type"] for message in game.received}


def connect_with_name(kind, name):
    def observe(game, reply):
        for space in reply.get("observation_space", []):
            space[name] = {"size": [1], "space": "box"}
        for obs in reply.get("obs", []):
            obs[name] = [0.5]

    first = with_actions(**{name: 3, "aim": 0}) if kind == "action" else Controller()
    agents = [first, Controller()] if kind == "policy name" else [first]
    first.policy_name = name if kind == "policy name" else first.policy_name
    return connect(agents, observe if kind == "observation" else None)[0]


@pytest.mark.parametrize("kind", ["action", "observation", "policy name"])
@pytest.mark.parametrize("name", ["shape", "device", "dtype", "space", "batch_size", "self", ""])
def test_a_name_that_a_spec_cannot_hold_is_refused(kind, name):
    with pytest.raises(ts.SpecError, match=f"the {kind} '{name}'.*Rename it"):
        connect_with_name(kind, name)


@pytest.mark.parametrize("name", ["action", "done", "action_mask", "keys", "step_count"])
def test_an_action_may_have_the_name_of_an_entry(name):
    raw = connect_with_name("action", name)
    env = ts.with_mask(raw)
    data = env.rollout(6, ts.MaskedPolicy(env), break_when_any_done=False)
    assert (data["action", name].shape, raw.call("illegal_count")) == ((1, 6), [0])


@pytest.mark.parametrize("kind", ["observation", "policy name"])
def test_no_entry_of_ours_can_be_taken_in_silence(kind):
    env = ts.with_mask(connect([Controller()])[0])
    names = BOOKKEEPING | {"collector", "_reset", "_step", "advantage", "td_error"}
    for make in (ts.MaskedPolicy, ts.MaskedQPolicy):
        names |= set(env.rollout(2, make(env, mask_hook=lambda td: [True] * 15)).keys())
    for name in names - MISSIONS - {"obs", "action_mask"}:
        with pytest.raises(ts.SpecError, match=f"{kind} '{name}'.*Rename it"):
            connect_with_name(kind, name)
