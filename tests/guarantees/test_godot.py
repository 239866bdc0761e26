"""A Godot game gets no illegal action, and its cameras are read as it sends them."""

import json
from contextlib import closing

import pytest
import torch

import torchspecs as ts
from tests.godot_game import Controller, Game, framed


def agent_with(policy_name="shared_policy", **sizes):
    agent = Controller()
    agent.policy_name = policy_name
    agent.space = {name: (size, "discrete") for name, size in sizes.items()}
    agent.deal()
    return agent


def flat(agent):
    return [entry for row in agent.allowed.values() for entry in row]


def one_list_per_action(agent):
    return list(agent.allowed.values())


def by_name(agent):
    return agent.allowed


def connect(agents, mask_of, *, sorts=True, **options):
    def tamper(game, reply):
        for observation, agent in zip(reply.get("obs", []), game.agents, strict=False):
            observation["action_mask"] = mask_of(agent)
        return framed(json.dumps(reply, sort_keys=sorts).encode())

    return closing(ts.GodotEnv(port=Game(agents, tamper).start(), timeout=20, **options))


def illegal_at_random(game):
    env = ts.with_mask(game)
    env.rollout(30, ts.MaskedPolicy(env), break_when_any_done=False)
    return sum(game.call("illegal_count"))


@pytest.mark.parametrize(("mask_of", "items"), [(flat, 3), (flat, 4), (one_list_per_action, 4)])
def test_a_mask_without_names_is_refused_until_the_order_of_sorted_keys_is_known(mask_of, items):
    with pytest.raises(ts.SetupError, match=r"action_order=.*by action name"):
        connect([agent_with(turn=4, item=items)], mask_of)
    with connect([agent_with(turn=4, item=items)], mask_of, action_order=["turn", "item"]) as game:
        assert illegal_at_random(game) == 0
    with connect([agent_with(turn=4, item=items)], by_name) as game:
        assert illegal_at_random(game) == 0


def test_a_mask_that_loses_its_names_later_is_refused_then():
    def names_at_first(agent):
        return flat(agent) if agent.steps else by_name(agent)

    agent = agent_with(turn=4, item=3)
    with connect([agent], names_at_first) as game:
        with pytest.raises(ts.SetupError, match="action_order="):
            illegal_at_random(game)
        assert agent.illegal == 0


def test_each_policy_name_has_its_own_order():
    agents = [agent_with("pilot", turn=4, item=3), agent_with("gunner", item=4, turn=3)]
    order = {"pilot": ["turn", "item"], "gunner": ["item", "turn"]}
    with connect(agents, flat, action_order=order) as game:
        assert illegal_at_random(game) == 0


@pytest.mark.parametrize("order", [["turn"], ["turn", "turn"], ["turn", "itme"], "turn,item", 5])
def test_an_order_must_list_each_action_once(order):
    with pytest.raises(ts.SetupError, match="each of 'item', 'turn' once"):
        connect([agent_with(turn=4, item=3)], flat, action_order=order)


def test_an_order_cannot_overrule_a_game_that_shows_its_own():
    with pytest.raises(ts.SetupError, match="the game declares 'turn', 'item'"):
        connect([agent_with(turn=4, item=3)], flat, sorts=False, action_order=["item", "turn"])


@pytest.mark.parametrize("shape", [[3, 5, 8], [5, 8, 3], [4, 5, 8]], ids=str)
def test_a_red_picture_is_red_whichever_way_the_camera_declares_its_shape(shape):
    red = [255, 0, 0, 255][: min(shape)]

    class Camera(Controller):
        def get_obs_space(self):
            return {**super().get_obs_space(), "camera_2d": {"size": shape, "space": "box"}}

        def get_obs(self):
            return {**super().get_obs(), "camera_2d": bytes(red * 5 * 8).hex()}

    with connect([Camera()], by_name, sorts=False) as game:
        assert game.reset()["camera_2d"][0].tolist() == [[red] * 8] * 5
        seen = ts.select_observations(game, cnn_keys="camera_2d", screen_size=8).reset()
        assert seen["camera_2d"][0].to(torch.float32).mean((1, 2)).tolist() == [255, 0, 0]


def test_an_observation_that_the_network_would_not_get_is_refused():
    class Counting(Controller):
        def get_obs_space(self):
            return {**super().get_obs_space(), "step_count": {"size": [1], "space": "box"}}

        def get_obs(self):
            return {**super().get_obs(), "step_count": [self.steps]}

    with pytest.raises(ts.SpecError, match=r"'step_count'.*Rename it"):
        connect([Counting()], by_name)


def test_a_mask_under_another_name_is_not_left_out():
    class Misnamed(Controller):
        def get_obs_space(self):
            return {"obs": super().get_obs_space()["obs"]}

        def get_obs(self):
            observation = super().get_obs()
            observation["valid_actions"] = observation.pop("action_mask")
            return observation

    with pytest.raises(ts.SpecError, match=r"'valid_actions'.*send it as .action_mask"):
        ts.GodotEnv(port=Game([Misnamed()]).start(), timeout=20)
