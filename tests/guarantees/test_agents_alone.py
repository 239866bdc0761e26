"""An agent is asked without its group only where that cannot change its action."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict.nn import TensorDictModule
from torch import nn

import torchspecs as ts

DOORS = 4
KEY = ("agents", "observation")
QUICK = {"frames": 32, "steps": 8, "eval_episodes": 1, "hidden": (8,), "progress": False}


class Doors(ParallelEnv):
    """Each agent sees a door and an alarm, and the simulator counts the forbidden moves.

    Nobody may take the door that it sees. While the second agent hears the alarm, the first must
    take door 0. The second leaves after `leaves` steps.
    """

    metadata = {"name": "doors"}  # noqa: RUF012

    def __init__(self, alarms=True, leaves=30):
        self.possible_agents = ["agent_0", "agent_1"]
        self.alarms = alarms
        self.leaves = leaves
        self.random = np.random.default_rng(0)
        self.forbidden = 0

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(DOORS)

    def _observe(self):
        doors = self.random.integers(1, DOORS, 2)
        noises = [0, self.random.integers(6, 8) if self.alarms else 0]
        rows = np.float32([doors, noises]).T
        self.seen = dict(zip(self.possible_agents, rows, strict=True))
        return {agent: self.seen[agent] for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.steps = 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.steps += 1
        for agent in self.agents:
            other = self.seen["agent_1" if agent == "agent_0" else "agent_0"]
            self.forbidden += actions[agent] == self.seen[agent][0]
            self.forbidden += other[1] == 7 and actions[agent] != 0
        ends = {"agent_0": self.steps >= 30, "agent_1": self.steps >= self.leaves}
        ends = {agent: ends[agent] for agent in self.agents}
        observations = self._observe()
        self.agents = [agent for agent in self.agents if not ends[agent]]
        rewards = dict.fromkeys(ends, 0.0)
        return observations, rewards, ends, dict.fromkeys(ends, False), {a: {} for a in ends}


def not_its_own_door(td):
    return torch.arange(DOORS) != td[KEY][..., :1]


def heeds_the_alarm(td):
    """It reads the other agent, and for most of the values in the space that changes nothing."""
    is_alarmed = td[KEY].flip(-2)[..., 1:] == 7
    return not_its_own_door(td) & (~is_alarmed | (torch.arange(DOORS) == 0))


class HeedsTheAlarm(nn.Module):
    def forward(self, seen):
        is_alarmed = seen.flip(-2)[..., 1:] == 7
        doors = torch.arange(DOORS)
        return 9.0 * (is_alarmed & (doors == 0)) - 1.0 * (doors == seen[..., :1])


def forbidden_moves(simulator, act):
    observations, _ = simulator.reset()
    while simulator.agents:
        observations, *_ = simulator.step(act({a: observations[a] for a in simulator.agents}))
    return simulator.forbidden


def one_by_one(policy):
    return lambda seen: {agent: policy.act(own, agent=agent) for agent, own in seen.items()}


def hooked_layer():
    layer = nn.Linear(2, DOORS)
    layer.register_forward_hook(lambda _, inputs, output: HeedsTheAlarm()(*inputs))
    return nn.Sequential(layer)


READERS = {
    "hook": lambda: {"mask_hook": heeds_the_alarm},
    "dependent": lambda: {"mask_hook": ts.Dependent(lambda td, chosen: heeds_the_alarm(td))},
    "net": lambda: {"net": HeedsTheAlarm()},
    "layer": lambda: {"net": nn.Sequential(nn.Identity(), HeedsTheAlarm())},
    "module hook": lambda: {"net": hooked_layer()},
    "function": lambda: {
        "net": TensorDictModule(HeedsTheAlarm().forward, [KEY], [("agents", "logits")])
    },
}


@pytest.mark.parametrize("kind", READERS)
def test_code_that_reads_another_agent_gets_the_whole_group_or_nothing(kind):
    policy = ts.MaskedPolicy(ts.with_mask(Doors()), **READERS[kind]())
    assert forbidden_moves(Doors(), policy.act) == 0
    first = Doors().reset()[0]["agent_0"]
    for call in (lambda: policy.act(first, agent=0), lambda: policy.act({"agent_0": first})):
        with pytest.raises(ts.SetupError, match=r"reads the other agents.*\{agent: observation\}"):
            call()


def test_a_policys_own_forward_gets_the_whole_group_or_nothing():
    class Heeding(ts.MaskedPolicy):
        def forward(self, td):
            return super().forward(td.set(("agents", "action_mask"), heeds_the_alarm(td)))

    policy = Heeding(ts.with_mask(Doors()))
    assert forbidden_moves(Doors(), policy.act) == 0
    with pytest.raises(ts.SetupError, match="own `forward`"):
        forbidden_moves(Doors(), one_by_one(policy))


class AvoidsItsDoor(nn.Module):
    def forward(self, seen):
        return -nn.functional.one_hot(seen[..., 0].long(), DOORS).float()


class OwnForward(ts.MaskedPolicy):
    def forward(self, td):
        return super().forward(td.set(("agents", "action_mask"), not_its_own_door(td)))


LONERS = {
    "hook": lambda env: ts.MaskedPolicy(env, mask_hook=not_its_own_door),
    "q": lambda env: ts.MaskedQPolicy(env, mask_hook=not_its_own_door),
    "dependent": lambda env: ts.MaskedPolicy(
        env, mask_hook=ts.Dependent(lambda td, chosen: not_its_own_door(td))
    ),
    "net": lambda env: ts.MaskedPolicy(env, AvoidsItsDoor()),
    "forward": OwnForward,
}


@pytest.mark.parametrize("kind", LONERS)
def test_code_that_reads_its_own_row_serves_agents_alone_and_as_they_leave(kind):
    policy = LONERS[kind](ts.with_mask(Doors()))

    def unnamed(seen):
        return {agent: policy.act(own) for agent, own in seen.items()}

    for act in (policy.act, one_by_one(policy), torch.inference_mode()(unnamed)):
        assert forbidden_moves(Doors(alarms=False, leaves=5), act) == 0


def test_following_the_code_leaves_the_draws_as_they_were():
    seen = np.zeros((50, 2), np.float32)
    policy = ts.MaskedPolicy(ts.with_mask(Doors()), nn.Linear(2, DOORS), mask_hook=not_its_own_door)
    draws = []
    for row_wise in (False, True):
        policy.row_wise = row_wise
        torch.manual_seed(0)
        draws.append([policy.act(seen, agent=1, greedy=False).tolist() for _ in range(2)])
    assert draws[0] == draws[1]


def test_a_hook_that_goes_through_numpy_needs_the_users_word():
    def hook(td):
        return np.arange(DOORS) != td[KEY].numpy()[..., :1]

    policy = ts.MaskedPolicy(ts.with_mask(Doors()), mask_hook=hook)
    with pytest.raises(ts.SetupError, match=r"`numpy`.*policy\.row_wise = True"):
        forbidden_moves(Doors(), one_by_one(policy))
    policy.row_wise = True
    torch.save(policy, stream := io.BytesIO())
    for each in (policy, torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
        assert forbidden_moves(Doors(alarms=False, leaves=5), one_by_one(each)) == 0


class TargetsAndDoors(Doors):
    def action_space(self, agent):
        return spaces.MultiDiscrete([2, DOORS])


@pytest.mark.parametrize("greedy", [False, True])
def test_a_later_branch_is_followed_along_the_choice_that_was_made(greedy):
    def not_the_targets_door(td, chosen):
        if not chosen:
            return torch.tensor([False, True])
        doors = td[KEY][..., 0].gather(-1, chosen[0])
        return torch.arange(DOORS) != doors.unsqueeze(-1)

    env = ts.with_mask(TargetsAndDoors())
    policy = ts.MaskedPolicy(env, mask_hook=ts.Dependent(not_the_targets_door))
    assert policy.act([2, 0], agent=1, greedy=greedy)[1] != 2
    with pytest.raises(ts.SetupError, match="reads the other agents"):
        policy.act([2, 0], agent=0, greedy=greedy)


def test_a_hook_on_the_whole_group_can_be_told_who_is_out():
    def follows_only_the_living(td):
        has_company = td["agents", "active"].all(-1, keepdim=True).expand(*td.batch_size, 2)
        return (torch.arange(DOORS) == 0) == has_company.unsqueeze(-1)

    env = ts.with_mask(Doors(alarms=False, leaves=2))
    policy = ts.MaskedPolicy(env, mask_hook=follows_only_the_living)
    states = env.rollout(4, policy)["agents"]
    seen = {"observation": states["observation"], "active": states["active"]}
    assert (policy.act(seen)[:, 0] == 0).tolist() == [True, True, False, False]


def test_who_else_is_active_is_known_only_in_a_game_of_turns():
    def hook_for(name, size):
        def hook(td):
            mask = torch.ones(*td[name].shape, size, dtype=torch.bool)
            mask[td[name, "active"].sum(-1) == 1] = torch.arange(size) == 3
            return mask

        return hook

    policy = ts.MaskedPolicy(ts.make("pettingzoo/tictactoe"), mask_hook=hook_for("player", 9))
    assert policy.act(np.zeros((3, 3, 2)), np.ones(9), agent=1) == 3
    policy = ts.MaskedPolicy(ts.with_mask(Doors()), mask_hook=hook_for("agents", DOORS))
    with pytest.raises(ts.SetupError, match="reads the other agents"):
        policy.act([2, 0], agent=1)


def test_a_hook_may_read_the_teammates_that_are_given():
    def not_the_firsts_door(td):
        return (torch.arange(DOORS) != td[KEY][..., :1, :1]).expand(*td["agents"].shape, -1)

    policy = ts.MaskedPolicy(ts.with_mask(Doors()), mask_hook=not_the_firsts_door)
    assert policy.act([2, 0], agent=0) != 2
    for agent in (1, None):
        with pytest.raises(ts.SetupError, match="'not_the_firsts_door' reads the other agents"):
            policy.act([2, 0], agent=agent)


@pytest.mark.parametrize("as_tensordict_module", [False, True])
def test_torchs_own_layers_serve_any_agent(as_tensordict_module):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, DOORS))
    seen = np.random.default_rng(0).normal(0, 9, (7, 2)).astype(np.float32)
    expected = net(torch.from_numpy(seen)).argmax(-1).tolist()
    assert len(set(expected)) > 1
    if as_tensordict_module:
        net = TensorDictModule(net, [KEY], [("agents", "logits")])
    policy = ts.MaskedPolicy(ts.with_mask(Doors()), net)
    assert policy.act(seen).tolist() == expected
    assert [policy.act(one, agent=1) for one in seen] == expected


def test_a_critic_of_ones_own_needs_the_whole_group_only_if_it_reads_it(tmp_path):
    class Own(nn.Linear):
        pools = False

        def forward(self, seen):
            return super().forward(seen + seen.flip(-2) if self.pools else seen)

    policy = ts.train(Doors, critic=Own(2, 1), out=tmp_path, **QUICK).policy
    seen, _ = Doors().reset()
    assert policy.value(seen["agent_1"]) == pytest.approx(policy.value(seen)["agent_1"])
    Own.pools = True
    with pytest.raises(ts.SetupError, match="critic's Own reads the other agents"):
        policy.value(seen["agent_1"], agent=1)


def test_a_search_obeys_a_function_unless_it_reads_the_other_player(tmp_path):
    pyspiel = pytest.importorskip("pyspiel")

    flipped = []

    def corners(td, chosen):
        empty_cells = td["player", "observation"][..., 0, :, :].sum((-1, -2)).flip(flipped)
        return torch.isin(torch.arange(9), torch.tensor([6, 8])) | (empty_cells < 9)[..., None]

    game = "openspiel/tic_tac_toe"
    policy = ts.train(game, mask_hook=ts.Dependent(corners), out=tmp_path, **QUICK).policy
    state = pyspiel.load_game("tic_tac_toe").new_initial_state()
    assert policy.act(state, simulations=8) in (6, 8)
    flipped.append(-1)
    with pytest.raises(ts.SetupError, match=r"one player at a time.*'corners' reads"):
        policy.act(state, simulations=8)


def test_exploitability_is_left_out_only_for_a_hook_that_reads_the_other_player():
    pytest.importorskip("pyspiel")
    env = ts.make("openspiel/kuhn_poker")

    def figures(flipped):
        def hook(td):
            has_king = td["player", "observation"][..., 4:5].flip(flipped) > 0
            return has_king | (torch.arange(2) == 0)

        return ts.evaluate(ts.MaskedPolicy(env, mask_hook=hook), env, episodes=2).figures

    assert "exploitability" in figures([])
    assert "exploitability" not in figures([-2])
