"""Things under a mask's name that must not be trusted, and masks in less usual places."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import vmas
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import FlattenObservation
from torchrl.envs import ExcludeTransform, TicTacToeEnv, Transform, TransformedEnv
from vmas.scenarios.navigation import Scenario

import torchspecs as ts
from tests.diagnostics.hand_made import Walk, mask_at
from tests.envs.zoo_toys import TurnRunners
from tests.masking.offers import Fixed, Offer, ParallelOffer, TorchOffer, as_indices
from tests.toys import ring_mask

pytestmark = pytest.mark.filterwarnings("error::torchspecs.MaskWarning")
FOUR = spaces.Discrete(4)


def having(simulator, **members):
    vars(simulator).update(members)
    return simulator


@pytest.mark.parametrize(
    ("place", "name", "value"),
    [
        ("method", "get_valid_actions", [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ("method", "get_action_mask", [0, -np.inf, 0, 0]),
        ("method", "legal_actions", [1, 2, 3, 4]),
        ("attribute", "valid_actions", [0, 3, -1, -1]),
        ("attribute", "valid_actions", []),
    ],
)
def test_a_member_that_cannot_be_read_is_refused(place, name, value):
    with pytest.raises(ts.SetupError, match=name):
        ts.with_mask(Offer(place, name, lambda mask: value))


def test_a_list_of_all_actions_hides_no_other_mask():
    every = {"available_actions": [0, 1, 2, 3]}
    env = ts.with_mask(having(Offer("attribute", "valid_actions", as_indices), **every))
    assert env.mask_source == "attribute valid_actions"
    with pytest.raises(ts.SetupError, match='mask="mask"'):
        ts.with_mask(having(Offer("info", "mask"), **every))
    assert ts.with_mask(having(Offer(None), **every)).mask_source == "attribute available_actions"


class Helpers(Offer):
    available_actions = (0, 1, 2, 3)
    valid_actions = ("up", "down", "left", "right")

    def make_mask(self, width, height):
        raise AssertionError


def test_constants_and_helpers_are_no_masks():
    assert ts.with_mask(Helpers(None)).mask_source is None
    switches = having(Fixed(spaces.MultiBinary(3)), available_actions=[0, 1, 2])
    assert ts.with_mask(switches).reset()["action_mask"].all()


def test_an_attribute_with_two_readings_is_asked_about():
    with pytest.raises(ts.SetupError, match='mask_form="indices"'):
        ts.with_mask(having(Fixed(spaces.Discrete(2)), valid_actions=[0, 1]))


def test_a_method_that_stops_giving_a_mask_is_an_error():
    simulator = Offer("method", "get_action_mask")
    env = ts.with_mask(simulator)
    simulator.encode = lambda mask: None
    with pytest.raises(ts.SetupError, match="now gives none"):
        env.reset()


class Late(Offer):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {}


@pytest.mark.parametrize("name", ["valid_actions", "actionMask", "legal_moves", "mask"])
def test_a_mask_that_comes_only_with_a_step_is_an_error_and_a_fault(name):
    env = ts.with_mask(Late("info", name))
    with pytest.raises(ts.SetupError, match="not on reset"):
        env.rollout(2)
    assert [one.code for one in ts.check(Late("info", name), steps=2).findings] == [
        "unadopted-mask"
    ]
    assert not ts.check(Late("info", name), steps=2).ok


class LateOnSpec(TorchOffer):
    def _step(self, tensordict):
        self.action_spec.update_mask(self._offered())
        return self._state().set("reward", torch.ones(1))


def test_check_finds_a_mask_that_is_first_put_on_the_spec_in_a_step():
    assert "none in reset()" in str(ts.check(ts.with_mask(LateOnSpec(None)), steps=2))


class Mirror(Transform):
    def __init__(self):
        super().__init__(in_keys_inv=["action"], out_keys_inv=["action"])

    def _inv_apply_transform(self, action):
        return 3 - action


def listing(place):
    return Offer(place, "valid_actions", as_indices)


@pytest.mark.parametrize(
    "build",
    [
        lambda: gym.wrappers.vector.TransformAction(
            SyncVectorEnv([partial(listing, "method")] * 2), lambda action: 3 - action
        ),
        lambda: TransformedEnv(TorchOffer("method", "get_action_mask"), Mirror()),
        lambda: TransformedEnv(TorchOffer("spec"), Mirror()),
    ],
)
def test_a_mask_below_a_layer_that_renumbers_actions_is_not_adopted(build):
    with pytest.raises(ts.SetupError, match=r"(TransformAction|Mirror) changes the actions"):
        ts.with_mask(build())


def test_a_likely_mask_that_a_layer_drops_is_refused():
    with pytest.raises(ts.SetupError, match="FlattenObservation"):
        ts.with_mask(FlattenObservation(Offer("obs", "mask")))
    with pytest.raises(ts.SetupError, match="ExcludeTransform"):
        ts.with_mask(TransformedEnv(TicTacToeEnv(), ExcludeTransform("mask")))


def runners(method):
    simulator = ParallelOffer(None, None)
    return having(simulator, get_action_mask=partial(method, simulator))


def of_one(simulator, agent=None):
    return ring_mask(simulator.moves[agent or simulator.agents[0]])


def of_the_living(simulator):
    return [of_one(simulator, agent) for agent in simulator.agents]


@pytest.mark.parametrize("method", [of_one, of_the_living])
def test_each_agent_gets_its_own_mask(method):
    simulator = runners(method)
    env = ts.with_mask(simulator)
    td = env.reset()
    simulator.moves["runner_2"] = 1  # The others stay at 0.
    simulator._move = lambda agent, action: (agent == "runner_0", False)
    masks = env.rand_step(td)["next", "runner", "action_mask"]
    assert masks[1:].tolist() == [ring_mask(0).tolist(), ring_mask(1).tolist()]


def test_one_mask_for_all_agents_is_not_adopted_and_a_function_may_take_the_agent():
    with pytest.raises(ts.SetupError, match="same for all agents"):
        ts.with_mask(runners(lambda simulator: ring_mask(0)))
    env = ts.with_mask(ParallelOffer(None, None), mask=lambda env, agent: of_one(env, agent))
    assert not env.rollout(12, break_when_any_done=False)["runner", "action_mask"].all()


class MoverOnly(TurnRunners):
    def _info(self, agent):
        return {"legal_actions": [1, 2] if agent == "b_0" else [0, 3]}

    def reset(self, seed=None, options=None):
        super().reset()
        self.infos["b_0"] = {}

    def step(self, action):
        super().step(action)
        self.infos = {agent: self._info(agent) for agent in self.agents}


def test_a_group_that_has_yet_to_move_is_not_said_to_have_no_mask():
    env = ts.with_mask(MoverOnly(lives=(3, 3), source=None, names=["a_0", "b_0"]))
    assert "no mask" not in env.mask_source
    assert env.rollout(2)["b", "action_mask"][1, 0].tolist() == [False, True, True, False]


@pytest.mark.parametrize("key", ["action_mask", "avail_actions"])
def test_a_groups_mask_may_be_at_the_root(key):
    env = ts.with_mask(Walk(key=key))
    steps = env.rollout(4)["agents"]
    assert env.mask_source == f'td["{key}"] at the root'
    assert steps["action_mask"].equal(mask_at(steps["observation"]))


def away_from_the_middle(agent):
    return (torch.arange(9) < 4) == (agent.state.pos[:, :1] > 0)


class ByAgent(Scenario):
    def action_mask(self, agent):
        return away_from_the_middle(agent)


class ForAll(Scenario):
    def get_action_masks(self):
        return [away_from_the_middle(agent) for agent in self.world.agents]


def by_name(env):
    return {agent.name: away_from_the_middle(agent) for agent in env.agents}


@pytest.mark.parametrize(("kind", "mask"), [(ByAgent, None), (ForAll, None), (Scenario, by_name)])
def test_a_vmas_scenario_may_give_the_mask(kind, mask):
    simulator = vmas.make_env(kind(), num_envs=3, continuous_actions=False, n_agents=3, seed=0)
    steps = copy.deepcopy(ts.with_mask(simulator, mask=mask)).rollout(3)["agents"]
    assert steps["action_mask"].equal((torch.arange(9) < 4) == (steps["observation"][..., :1] > 0))


class Seeded(TorchOffer):
    def __init__(self):
        super().__init__("spec")
        self.of_torch, self.of_numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def _reset(self, tensordict=None, **kwargs):
        self.drawn = torch.rand(1, generator=self.of_torch).item(), self.of_numpy.random()
        return super()._reset()


def test_the_search_leaves_a_torchrl_envs_random_streams_alone():
    alone, masked = Seeded(), Seeded()
    alone.reset()
    ts.with_mask(masked).reset()
    assert masked.drawn == alone.drawn
