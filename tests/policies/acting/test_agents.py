"""One player, one agent of a group, or all of them at once."""

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners
from tests.policies.acting.sims import Sampler, greedily, opinionated, prefers
from tests.training.team_tasks import Team
from torchspecs.networks.mlp import DefaultNetwork
from torchspecs.networks.per_agent import PerAgentNetwork
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.spec import spec_of


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_each_player_of_a_self_play_policy_moves_as_in_the_env(recurrent):
    env, game = ts.with_mask(tictactoe()), tictactoe()
    policy = opinionated(ts.MaskedPolicy(env, recurrent=recurrent))
    td, shared, own = env.reset(), policy.memory(), [policy.memory(), policy.memory()]
    game.reset()
    while not td["done"]:
        seat, seen = game.possible_agents.index(game.agent_selection), game.last()[0]
        action = policy.act(seen, agent=game.agent_selection, memory=shared)
        assert policy.act(seen["observation"], seen["action_mask"], memory=own[seat]) == action
        assert action == greedily(policy, td)["player", "action"][seat]
        game.step(action)
        td = env.step_mdp(env.step(td))


@pytest.mark.parametrize("kind", [ts.MaskedPolicy, ts.MaskedQPolicy])
def test_one_players_draws_are_legal_and_follow_the_seed(kind):
    policy = kind(ts.with_mask(tictactoe()))
    if kind is ts.MaskedQPolicy:
        policy.epsilon = 1.0
    board, mask = np.zeros((3, 3, 2)), np.arange(9) % 4 == 0
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append([policy.act(board, mask, agent=1, greedy=False) for _ in range(40)])
    assert draws[0] == draws[1]
    assert set(draws[0]) == {0, 4, 8}


def test_one_board_in_a_tensordict_is_pointed_to_act():
    env = ts.with_mask(tictactoe())
    one = env.reset()["player"][0]
    for td in (one, TensorDict(player=one)):
        with pytest.raises(ts.SpecError, match=r"agent axis of group 'player'.*policy\.act"):
            ts.MaskedPolicy(env)(td)


def test_a_parallel_env_is_played_by_its_dicts_while_agents_go_out():
    simulator = ParallelRunners()
    policy = prefers(ts.with_mask(ParallelRunners()), 0, 1, 2, 3)
    seen, moves = simulator.reset()[0], []
    while simulator.agents:
        moves.append(policy.act({agent: seen[agent] for agent in simulator.agents}))
        seen = simulator.step(moves[-1])[0]
    assert moves[1:] == [
        {"runner_1": 2, "runner_2": 2},
        {"runner_1": 3, "runner_2": 3},
        {"runner_2": 3},
    ]
    with pytest.raises(ts.UnknownNameError, match="Did you mean 'runner_2'"):
        policy.act(seen["runner_2"], agent="Runner_2")
    with pytest.raises(ts.UnknownNameError, match="expected 0 to 2"):
        policy.act(seen["runner_2"], agent=3)
    with pytest.raises(ts.SetupError, match="`mask` has no entry for 'runner_2'"):
        policy.act(seen, [1, 1, 1, 1])


def test_an_agents_name_says_which_group_it_is_in():
    env = ts.make("vmas/simple_speaker_listener", num_envs=4, seed=0)
    policy = opinionated(ts.MaskedPolicy(env))
    td = greedily(policy, env.reset())
    seen = {f"{name}_0": td[name, "observation"][:, 0] for name in ("listener", "speaker")}
    for agent, action in policy.act(seen).items():
        expected = td[agent[:-2], "action"][:, 0].tolist()
        assert action.tolist() == policy.act(seen[agent], agent=agent).tolist() == expected
        assert policy.act(seen[agent], group=agent[:-2]).tolist() == expected
    with pytest.raises(ts.SetupError, match="Name one with `group`"):
        policy.act(seen["speaker_0"])


@pytest.fixture(scope="module")
def team():
    return ts.make("vmas/navigation", num_envs=8, n_agents=3, seed=0, task_rule=False)


class Pooling(torch.nn.Linear):
    def forward(self, seen):
        return super().forward(seen - seen.mean(-2, keepdim=True))


class BySeat(torch.nn.Linear):
    def forward(self, seen):
        return super().forward(seen + torch.arange(3.0).unsqueeze(-1))


def separate(env):
    group = groups_of(env)["agents"]
    return {
        "net": PerAgentNetwork(spec_of(env), group, lambda: DefaultNetwork(spec_of(env), group, 9))
    }


def unlike_the_first(td):
    right = td["agents", "observation"][..., :1, :1] > 0
    return ((torch.arange(9) < 4) == right).expand(-1, 3, -1)


@pytest.mark.parametrize(
    ("options", "needs"),
    [
        (lambda env: {}, None),
        (lambda env: {"net": torch.nn.Sequential(torch.nn.Linear(18, 9), torch.nn.GELU())}, None),
        (separate, "agent"),
        (lambda env: {"mask_hook": lambda td: td["agents", "observation"][..., :9] >= 0}, None),
        (lambda env: {"net": BySeat(18, 9)}, "agent"),
        (lambda env: {"mask_hook": lambda td: torch.eye(3, 9, dtype=torch.bool)}, "agent"),
        (lambda env: {"net": Pooling(18, 9)}, "group"),
        (lambda env: {"mask_hook": unlike_the_first}, "group"),
    ],
)
def test_one_agent_is_answered_only_if_that_is_its_action_in_the_group(team, options, needs):
    policy = opinionated(ts.MaskedPolicy(team, **options(team)))
    td = greedily(policy, team.reset())
    seen, expected = td["agents", "observation"], td["agents", "action"]
    assert policy.act(seen).tolist() == expected.tolist()
    by_name = policy.act({f"agent_{seat}": seen[:, seat] for seat in (2, 0, 1)})
    assert by_name["agent_2"].tolist() == expected[:, 2].tolist()
    if needs == "group":
        with pytest.raises(ts.SetupError, match="reads the other agents"):
            policy.act(seen[:, 1], agent=1)
        return
    assert policy.act(seen[:, 1], agent=1).tolist() == expected[:, 1].tolist()
    assert policy.act(seen[0, 2], agent="agent_2") == expected[0, 2]
    if needs == "agent":
        with pytest.raises(ts.SetupError, match="`agent=`"):
            policy.act(seen[0, 1])
    else:
        assert policy.act(seen[:, 1]).tolist() == expected[:, 1].tolist()


def test_a_mission_is_given_by_name_or_by_number(team):
    places = {"north": [0, 0.8], "south": [0, -0.8], "east": [0.8, 0]}
    env = ts.with_missions(
        team, {k: {"start": [-x, -y], "goal": [x, y]} for k, (x, y) in places.items()}
    )
    policy = opinionated(ts.MaskedPolicy(env))
    td = greedily(policy, env.reset())["agents"]
    seen, numbers = td["observation"], td["mission"]
    assert policy.act(seen, mission=numbers).tolist() == td["action"].tolist()
    names = np.array(list(places))[numbers]
    assert policy.act(seen, mission=names).tolist() == td["action"].tolist()
    assert policy.act({"observation": seen, "mission": numbers}).tolist() == td["action"].tolist()
    south = policy.act(seen, mission="south")
    assert (south == td["action"].numpy())[numbers == 1].all()
    assert (south != td["action"].numpy()).any()
    with pytest.raises(ts.SetupError, match="`mission=`"):
        policy.act(seen)
    with pytest.raises(ts.UnknownNameError, match="Did you mean 'east'"):
        policy.act(seen, mission="eats")


def test_a_missions_name_also_gives_its_scenario():
    scenarios = [ts.Scenario("day", {"a": 0, "b": 1}), ts.Scenario("night", lambda random: [5, 6])]
    env = ts.with_missions(
        ts.with_mask(Sampler(masked=False)), scenarios=scenarios, apply=lambda *_: None
    )
    policy = ts.MaskedPolicy(
        env, mask_hook=lambda td: torch.arange(5) == 2 * td["scenario"] + td["mission"]
    )
    names = ["day/a", "day/b", "night/0", "night/1"]
    assert policy.act(np.zeros((4, 3)), mission=names).tolist() == [0, 1, 2, 3]


class SeesEachAgent(Team):
    def observation_space(self, agent):
        return spaces.Dict(dict.fromkeys(self.possible_agents, super().observation_space(agent)))

    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed, options)
        return dict.fromkeys(observations, observations), infos


def test_an_observation_with_entries_named_after_agents_is_one_agents_if_that_is_named():
    policy = opinionated(ts.MaskedPolicy(ts.with_mask(SeesEachAgent())))
    observations, _ = SeesEachAgent().reset(seed=0)
    each = {name: policy.act(seen, False, agent=name) for name, seen in observations.items()}
    assert each == policy.act(observations, False)
