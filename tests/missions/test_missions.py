import copy
import pickle
from collections import Counter
from itertools import permutations

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv as ParallelGame
from scipy.stats import chisquare
from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.envs.utils import check_env_specs

import torchspecs as ts

DOORS = {name: {"door": door} for door, name in enumerate("abcd")}


class Doors(gym.Env):
    """Shows the door that it was last given. Episodes last `door + 1` steps."""

    observation_space, action_space = spaces.Box(0, 9, (1,), np.float32), spaces.Discrete(4)
    wanted, options = 0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.steps, self.options = self.wanted, 0, options
        return np.float32([self.door]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.door]), 0.0, self.steps > self.door, False, {}


class Team(ParallelGame):
    """Each agent sees its own door, for one step."""

    metadata = {}  # noqa: RUF012

    def __init__(self, agents=("agent_0", "agent_1", "agent_2")):
        self.possible_agents, self.doors = list(agents), dict.fromkeys(agents, 0)

    def observation_space(self, agent):
        return Doors.observation_space

    def action_space(self, agent):
        return Doors.action_space

    def _seen(self):
        return {agent: np.float32([door]) for agent, door in self.doors.items()}

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents = []
        each = [dict.fromkeys(self.possible_agents, value) for value in (0.0, True, False, {})]
        return self._seen(), *each


def set_door(simulator, assignment):
    simulator.unwrapped.wanted = assignment["agent"]["door"]


def set_doors(simulator, assignment):
    simulator.doors = {agent: mission["door"] for agent, mission in assignment.items()}


def own_door(td):
    return td["mission"].unsqueeze(-1) == torch.arange(4)


def team(missions=DOORS, **kwargs):
    return ts.with_missions(Team(), missions, apply=set_doors, **kwargs)


def draw(env, count=1, **kwargs):
    return [tuple(env.reset(**kwargs)["agents", "mission"].tolist()) for _ in range(count)]


def three_doors():
    return gym.vector.SyncVectorEnv([Doors] * 3)


def doors_worker():
    return ts.with_mask(Doors())


def ruled_worker():
    return ts.with_mask(Doors(), own_door)


ENVS = {
    "plain": Doors,
    "vector": three_doors,
    "wrapped vector": lambda: gym.wrappers.vector.RecordEpisodeStatistics(three_doors()),
    "TorchRL": lambda: GymWrapper(Doors(), categorical_action_encoding=True),
    "transformed": lambda: TransformedEnv(doors_worker(), StepCounter(), auto_unwrap=False),
    "serial": lambda: SerialEnv(3, doors_worker),
}


def assert_follows_missions(env):
    batch = env.rollout(15, break_when_any_done=False)
    assert batch["mission"].unique().numel() > 1
    assert torch.equal(batch["observation"].squeeze(-1).long(), batch["mission"])
    assert torch.equal(batch["next", "mission"], batch["mission"])
    assert torch.equal(batch["action"], batch["mission"])


@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.parametrize("mask_first", [True, False])
def test_observation_and_mask_follow_the_mission_through_partial_resets(kind, mask_first):
    env = ts.with_mask(ENVS[kind](), own_door) if mask_first else ENVS[kind]()
    env = ts.with_missions(env, DOORS, apply=set_door, seed=0)
    env = env if mask_first else ts.with_mask(env, own_door)
    assert_follows_missions(env)
    check_env_specs(env)


@pytest.mark.parametrize("kind", [SerialEnv, pytest.param(ParallelEnv, marks=pytest.mark.slow)])
def test_rules_inside_workers_see_missions_added_outside(kind):
    extra = {"mp_start_method": "fork"} if kind is ParallelEnv else {}
    env = ts.with_missions(kind(2, ruled_worker, **extra), DOORS, apply=set_door, seed=0)
    with pytest.raises(ts.UnknownNameError):
        env.reset(options={"missions": {"agent": "z"}})
    assert env.reset(options={"missions": {"agent": "c"}})["mission"].tolist() == [2, 2]
    assert_follows_missions(env)
    env.close()


@pytest.mark.parametrize("missions_first", [True, False])
def test_selecting_observations_keeps_the_mission(missions_first):
    scenarios = [ts.Scenario("one", DOORS), ts.Scenario("two", DOORS)]
    steps = [
        lambda env: ts.with_missions(env, scenarios=scenarios, apply=set_door, seed=0),
        lambda env: ts.select_observations(env, mlp_keys=["observation"]),
    ]
    env = ts.with_mask(Doors(), own_door)
    for step in steps if missions_first else reversed(steps):
        env = step(env)
    assert_follows_missions(env)
    assert "scenario" in env.reset().keys()
    check_env_specs(env)


def test_a_real_gymnasium_env_plugs_in_with_one_function():
    def place(simulator, assignment):
        taxi = simulator.unwrapped
        taxi.initial_state_distrib = np.eye(500)[taxi.encode(2, 2, *assignment["agent"])]

    env = ts.with_missions(
        ts.make("gym/Taxi-v4", num_envs=8), [(0, 1), (3, 2)], apply=place, seed=0
    )
    td = env.reset()
    assert torch.equal(td["observation"], torch.tensor([241, 254])[td["mission"]])


def test_agents_of_all_groups_draw_from_one_set():
    env = ts.with_missions(Team(["fox_0", "hen_0", "hen_1"]), DOORS, apply=set_doors)
    td = ts.with_mask(env).reset(options={"missions": {"hen_1": "a", "fox_0": "d"}})
    assert td["fox", "mission"].tolist() == [3]
    assert td["hen", "mission"].tolist() in ([1, 0], [2, 0])
    assert torch.equal(td["hen", "observation"].flatten().long(), td["hen", "mission"])


def test_shuffle_is_uniform_over_the_24_assignments_of_successive_episodes():
    counts = Counter(draw(team(seed=0), 720))
    assert set(counts) == set(permutations(range(4), 3))
    assert chisquare(list(counts.values())).pvalue > 0.01


def test_a_seed_reproduces_the_sequence_however_it_is_given():
    expected = draw(team(seed=5), 10)
    env = team()
    draw(env, 3)
    env.set_seed(5)
    assert draw(env, 10) == expected
    assert draw(env, seed=5) + draw(env, 9) == expected
    masked = ts.with_mask(Team())
    masked.set_seed(5)
    assert draw(ts.with_missions(masked, DOORS, apply=set_doors), 10) == expected
    assert draw(team(seed=6), 10) != expected


def test_an_env_s_sequence_does_not_depend_on_its_neighbours():
    busy, quiet = (ts.with_missions(three_doors(), DOORS, apply=set_door, seed=1) for _ in "ab")
    td = busy.reset()
    for _ in range(5):
        td = busy.reset(td.set("_reset", torch.tensor([[True], [False], [False]])))
    quiet.reset()
    for _ in range(8):
        assert torch.equal(busy.reset()["mission"][1:], quiet.reset()["mission"][1:])


def test_fixed_keeps_the_order_and_cycle_visits_every_assignment_once():
    assert set(draw(team(strategy="fixed"), 3)) == {(0, 1, 2)}
    visited = draw(team(strategy="Cycle"), 48)
    assert sorted(visited[:24]) == list(permutations(range(4), 3))
    assert visited[24:] == visited[:24]


def test_too_few_missions_need_allow_repeats():
    two = {name: DOORS[name] for name in "ab"}
    with pytest.raises(ts.SetupError, match=r"2 missions for 3 agents.*allow_repeats"):
        team(two)
    assert len(set(draw(team(two, allow_repeats=True, strategy="cycle"), 8))) == 8
    assert draw(team(two, allow_repeats=True, strategy="fixed")) == [(0, 1, 0)]


def test_options_hold_for_one_episode_and_pins_for_good():
    env = team(pinned={"agent_1": "c"}, seed=0)
    assert set(draw(env, 20, options={"missions": {"agent_2": "a"}})) == {(1, 2, 0), (3, 2, 0)}
    assert set(draw(env, 60)) == {(x, 2, y) for x, y in permutations([0, 1, 3], 2)}
    everyone = {"agent_0": "d", "agent_1": "c", "agent_2": "b"}
    assert draw(env, options={"missions": everyone}) == [(3, 2, 1)]
    assert env.assignment().names == everyone


def test_other_options_reach_the_simulator():
    simulator = Doors()
    env = ts.with_missions(simulator, DOORS, apply=set_door)
    options = {"missions": {"agent": "b"}, "weather": "rain"}
    env.reset(options=options)
    assert simulator.options == {"weather": "rain"}
    assert "missions" in options


def fresh_doors(rng):
    return {name: {"door": rng.uniform(0, 9)} for name in "xyz"}


def scenarios():
    return [ts.Scenario("hall", DOORS, world="h"), ts.Scenario("maze", fresh_doors)]


def test_peeking_shows_the_next_episode_and_changes_nothing():
    peeked, plain = (team(None, scenarios=scenarios(), seed=2) for _ in "ab")
    doors = set()
    for episode in range(6):
        upcoming = peeked.peek_scenario()
        assert upcoming == peeked.peek_scenario()
        assert upcoming.name == ["hall", "maze"][episode % 2]
        td = peeked.reset()["agents"]
        assert (td == plain.reset()["agents"]).all()
        missions = list(upcoming.missions.values())
        shown = td["observation"].flatten().tolist()
        assert shown == pytest.approx([missions[i]["door"] for i in td["mission"]])
        assert td["scenario"].tolist() == [episode % 2] * 3
        doors.update(shown if episode % 2 else ())
    assert len(doors) == 9
    assert peeked.mission_name(1, 1) == "maze/y"


def test_an_override_lasts_one_episode_and_leaves_the_queue():
    env, plain = (team(None, scenarios=scenarios(), seed=2) for _ in "ab")
    env.reset(options={"scenario": "maze"})
    assert env.assignment().scenario.name == "maze"
    td = env.reset(options={"scenario": ts.Scenario("attic", [{"door": 7}] * 3)})
    assert td["agents", "observation"].flatten().tolist() == [7, 7, 7]
    assert env.observation_spec["agents", "scenario"].is_in(td["agents", "scenario"])
    assert draw(env, 6) == draw(plain, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"missions": {"agnet_1": "a"}},
            "unknown agent 'agnet_1'. Did you mean 'agent_1'.*agent_2",
        ),
        ({"missions": {"agent_1": "A"}}, "unknown mission 'A'. Did you mean 'a'.*'d'"),
        ({"scenario": "mace"}, "unknown scenario 'mace'. Did you mean 'maze'.*'hall'"),
        ({"missions": {"agent_1": "a", "agent_2": "a"}}, "mission 'a'.*given twice"),
        ({"missions": {"agent_1": "d"}}, r"given twice, to 'agent_0' \(pinned\)"),
        ({"missions": {"agent_0": "a"}}, "'agent_0' is pinned to mission 'd'"),
        ({"missions": ["a", "b"]}, "expected {agent: mission name}"),
        ({"scenario": {"a": 1}}, "expected a name or a ts.Scenario"),
        ({"scenario": ts.Scenario("big", {**DOORS, "e": {}})}, "5 missions.*room for 4"),
        (
            {"scenario": ts.Scenario("odd", {"a": DOORS["a"], "b": {}, "d": DOORS["d"]})},
            "mission 'b' of scenario 'odd' lacks the field 'door'",
        ),
    ],
)
def test_a_refused_reset_names_the_cause_and_changes_nothing(options, message):
    queue = {"hall": {"missions": DOORS}, "maze": {"missions": DOORS}}
    env, plain = (team(None, scenarios=queue, pinned={"agent_0": "d"}, seed=3) for _ in "ab")
    td, _ = env.reset(), plain.reset()
    with pytest.raises(ts.TorchSpecsError, match=message):
        env.reset(options=options, seed=9)
    assert env.assignment().names == plain.assignment().names
    assert torch.equal(env.rand_step(td)["next", "agents", "mission"], td["agents", "mission"])
    assert draw(env, 5) == draw(plain, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"missions": {}}, "at least one entry"),
        ({"missions": None}, "got neither"),
        ({"missions": {1: {}, "1": {}}}, "2 missions are named '1'"),
        ({"missions": lambda rng: None}, "function that returns"),
        ({"strategy": "shufle"}, "Did you mean 'shuffle'"),
        ({"pinned": {"agent_0": "e"}}, "unknown mission 'e'"),
        ({"missions": [ts.Scenario("s", DOORS)] * 2}, "2 scenarios are named 's'"),
        ({"missions": None, "scenarios": {"s": DOORS}}, "lacks the field 'missions'"),
        ({"apply": None}, "apply=fn"),
        ({"seed": 0.5}, "whole number"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(arguments, message):
    with pytest.raises(ts.TorchSpecsError, match=message):
        ts.with_missions(Team(), **{"missions": DOORS, "apply": set_doors, **arguments})


def test_missions_are_not_added_twice():
    with pytest.raises(ts.SetupError, match="already has missions"):
        ts.with_missions(ts.with_mask(team()), DOORS, apply=set_doors)


def test_a_vector_env_that_resets_itself_is_refused():
    env = gym.vector.SyncVectorEnv([Doors] * 2, autoreset_mode="SameStep")
    with pytest.raises(ts.SetupError, match="reset themselves"):
        ts.with_missions(gym.wrappers.vector.RecordEpisodeStatistics(env), DOORS, apply=set_door)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_alike_and_on_its_own(duplicate):
    env = ts.with_mask(three_doors(), lambda td: own_door(td))
    env = ts.with_missions(env, DOORS, apply=lambda *args: set_door(*args))
    env.reset()
    twin = duplicate(env)
    ahead = [twin.reset()["observation"] for _ in range(5)]
    assert all(torch.equal(env.reset()["observation"], expected) for expected in ahead)
    assert_follows_missions(twin)


def test_the_default_network_reads_the_mission():
    env = ts.with_mask(ts.with_missions(Doors(), DOORS, apply=lambda *args: None))
    policy = ts.MaskedPolicy(env)
    first, second = (env.reset(options={"missions": {"agent": name}}) for name in "ab")
    assert torch.equal(first["observation"], second["observation"])
    action = torch.tensor(0)
    assert policy.get_dist(first).log_prob(action) != policy.get_dist(second).log_prob(action)
