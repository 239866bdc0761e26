"""VDN, QMIX and central critics learn from the whole team, and from no one else."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import vmas
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import aec_to_parallel, parallel_to_aec
from torch import nn
from torchrl.envs import VmasWrapper
from torchrl.objectives import SoftUpdate
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

import torchspecs as ts

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
SHORT = {"frames": 1_500, "num_envs": 8, "hidden": (16,), "eval_episodes": 8}
TINY = {"frames": 64, "num_envs": 2, "steps": 16, "hidden": (8,), "eval_episodes": 1}


class Toy(ParallelEnv):
    """`sizes` has each agent's number of actions. A subclass's `play` gives the rewards."""

    metadata = {"name": "toy"}  # noqa: RUF012
    render_mode = None
    length = 1

    def __init__(self, sizes=None):
        self.sizes = sizes or {"agent_0": 2, "agent_1": 2}
        self.possible_agents = list(self.sizes)
        self.random = np.random.default_rng(0)

    def action_space(self, agent):
        return spaces.Discrete(self.sizes[agent])

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def observe(self, agent):
        return np.float32([self.time / self.length])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.time = 0
        self.secret = self.random.choice([-1.0, 1.0])
        return {a: self.observe(a) for a in self.agents}, {a: {} for a in self.agents}

    def leaves(self, agent, action):
        return False

    def step(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in self.agents)
        rewards = self.play(actions)
        self.time += 1
        ended = {a: self.time == self.length or self.leaves(a, actions[a]) for a in self.agents}
        seen = {agent: self.observe(agent) for agent in ended}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return seen, rewards, ended, dict.fromkeys(ended, False), {agent: {} for agent in ended}


class Shift(Toy):
    """Each of 10 steps pays the two agents 0.2 and 1.0. With action 1 the first one leaves."""

    length = 10

    def play(self, actions):
        return {agent: 0.2 if agent == "agent_0" else 1.0 for agent in self.agents}

    def leaves(self, agent, action):
        return agent == "agent_0" and action == 1


class VmasShift(BaseScenario):
    """The same, where the first agent dies by moving."""

    def make_world(self, batch_dim, device):
        world = World(batch_dim, device)
        for index in range(2):
            world.add_agent(Agent(f"agent_{index}", collide=False))
        return world

    def reset_world_at(self, env_index=None):
        pass

    def observation(self, agent):
        return agent.state.pos[:, :1]

    def reward(self, agent):
        return torch.full((self.world.batch_dim,), 0.2 if agent.name == "agent_0" else 1.0)

    def marked_dead(self, agent):
        return agent.state.vel.any(-1) & (agent.name == "agent_0")


class Favour(Toy):
    """Agent 0 earns 1/3 by action 0, or lets the second agent earn 1 by its last action."""

    def play(self, actions):
        first, second = self.agents[:2]
        helped = actions[first] == 1 and actions[second] == self.sizes[second] - 1
        return dict.fromkeys(self.agents, 0.0) | {first: (actions[first] == 0) / 3, second: helped}


UNEQUAL = {"agent_0": 3, "agent_1": 4}


class Zeros(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


def shift_on_vmas():
    return vmas.make_env(VmasShift(), num_envs=1, continuous_actions=False, max_steps=10)


@pytest.mark.parametrize("build", [Shift, shift_on_vmas])
@pytest.mark.parametrize(("action", "total"), [(0, 6.0), (1, 5.1)], ids=["stays", "leaves"])
def test_a_team_is_not_paid_for_losing_a_member(build, action, total):
    env = ts.with_mask(build())
    policy = ts.MaskedQPolicy(env, Zeros(1, env.full_action_spec["agents", "action"].n))
    actions = torch.tensor([action, 0]).expand(*env.batch_size, 2)
    episode = env.rollout(10, lambda td: td.set(("agents", "action"), actions.clone()))
    ts.make_loss("vdn", policy)(episode)
    # Where every value is 0, a step's error is the reward that the loss sees.
    assert episode["td_error"].sqrt().sum().item() == pytest.approx(total)


@pytest.mark.parametrize("algorithm", ["vdn", "qmix"])
def test_teammates_with_unequal_actions_learn_as_one_team(algorithm, tmp_path):
    build = partial(Favour, UNEQUAL)
    result = ts.train(build, algorithm=algorithm, out=tmp_path, epochs=8, lr=0.01, **SHORT)
    assert result.mean_return == pytest.approx(0.5)
    assert ts.evaluate(ts.load(tmp_path), build).mean_return == pytest.approx(0.5)


@pytest.mark.parametrize("names", [UNEQUAL, {"scout": 3, "tank": 4}], ids=["numbered", "named"])
def test_the_loss_of_an_unequal_team_sums_its_values_and_has_a_target_for_each(names):
    game = Favour(names)
    game.length = 3  # Long enough to bootstrap.
    env = ts.with_mask(game)
    nets = {name: nn.Linear(1, size) for name, size in names.items()}
    policy = ts.MaskedQPolicy(env, nets, epsilon=1.0)
    loss = ts.make_loss("vdn", policy, gamma=0.9)
    updater = SoftUpdate(loss, tau=0.25)
    with torch.no_grad():
        batch = env.rollout(30, policy, break_when_any_done=False)
        for weight in policy.parameters():
            weight += 1
    updater.step()
    errors = np.zeros(30)
    for name, net in nets.items():
        weight, bias = (part.detach().double().numpy().ravel() for part in net.parameters())
        now, then = batch[name][:, 0], batch["next", name][:, 0]
        values = now["observation"].numpy() * weight + bias
        future = (then["observation"].numpy() * (weight - 0.75) + bias - 0.75).max(-1)
        errors += values[np.arange(30), now["action"]] - then["reward"].numpy()[:, 0] / 2
        errors -= 0.9 * future * ~then["terminated"].numpy()[:, 0]
    assert loss(batch)["loss"].item() == pytest.approx(np.square(errors).mean(), rel=1e-5)


@pytest.mark.parametrize("metadata", [{}, {"cooperative": False}], ids=str)
def test_agents_of_another_role_are_not_in_the_team(metadata):
    game = Favour({"red_0": 3, "red_1": 4, "blue_0": 3, "blue_1": 4})
    game.metadata = metadata
    env = ts.with_mask(game)
    policy = ts.MaskedQPolicy(env)
    trained = set(ts.make_loss("qmix", policy, group="red_1").parameters())
    for name in env.group_map:
        own = set(policy.for_group(name).parameters())
        assert (own & trained) == (own if name.startswith("red") else set())


class Cooperative(Favour):
    metadata = {"name": "cooperative", "cooperative": True}  # noqa: RUF012


class Competitive(Favour):
    metadata = {"name": "competitive", "cooperative": False}  # noqa: RUF012


@pytest.mark.parametrize(
    "build",
    [lambda: parallel_to_aec(Favour(UNEQUAL)), partial(Competitive, UNEQUAL)],
    ids=["in turns", "declared"],
)
def test_the_unequal_sides_of_a_game_are_not_one_team(build):
    policy = ts.MaskedQPolicy(ts.with_mask(build()))
    trained = set(ts.make_loss("vdn", policy, group="agent_0").parameters())
    assert trained.isdisjoint(policy.for_group("agent_1").parameters())


def test_unequal_players_in_turns_are_one_team_if_the_game_says_so():
    policy = ts.MaskedQPolicy(ts.with_mask(parallel_to_aec(Cooperative(UNEQUAL))))
    assert set(ts.make_loss("vdn", policy).parameters()) >= set(policy.parameters())


@pytest.mark.parametrize("wrap", [lambda env: env, VmasWrapper], ids=["raw", "TorchRL's"])
def test_the_speaker_and_the_listener_are_one_team(wrap):
    simulator = vmas.make_env("simple_speaker_listener", num_envs=2, continuous_actions=False)
    policy = ts.MaskedQPolicy(ts.with_mask(wrap(simulator)))
    assert set(ts.make_loss("qmix", policy).parameters()) >= set(policy.parameters())


class Crew(Toy):
    """Both earn 1 if their actions are equal."""

    def __init__(self, **metadata):
        super().__init__({"pilot_0": 3, "gunner_0": 4})
        self.metadata = {"name": "crew", **metadata}

    def play(self, actions):
        return dict.fromkeys(self.agents, float(len(set(map(int, actions.values()))) == 1))


@pytest.mark.parametrize("learner", [{"algorithm": "vdn"}, {"central_critic": True}], ids=str)
def test_roles_that_share_every_reward_must_say_if_they_are_a_team(learner, tmp_path):
    with pytest.raises(ts.SetupError, match='"cooperative": True'):
        ts.train(Crew, out=tmp_path / "unsaid", **learner, **TINY)
    for answer in (True, False):
        ts.train(partial(Crew, cooperative=answer), out=tmp_path / str(answer), **learner, **TINY)
    policy = ts.MaskedQPolicy(ts.with_mask(Crew(cooperative=True)))
    assert set(ts.make_loss("vdn", policy).parameters()) >= set(policy.parameters())


class Duel(Toy):
    def play(self, actions):
        first, second = self.agents
        won = 1.0 if actions[first] == 0 else -1.0
        return {first: won, second: -won}


@pytest.mark.parametrize("sizes", [None, {"cat": 3, "mouse": 4}])
def test_opponents_are_not_trained_as_a_team(sizes, tmp_path):
    with pytest.raises(ts.SetupError, match=r'cancelled out.*algorithm="iql"'):
        ts.train(partial(Duel, sizes), algorithm="vdn", out=tmp_path / "vdn", **TINY)
    ts.train(partial(Duel, sizes), algorithm="iql", out=tmp_path / "iql", **TINY)


def test_a_team_whose_simultaneous_moves_come_in_turns_is_refused(tmp_path):
    def in_turns():
        return parallel_to_aec(Favour())

    with pytest.raises(ts.SetupError, match=r"aec_to_parallel\(env\)"):
        ts.train(in_turns, algorithm="vdn", out=tmp_path / "turns", **TINY)
    options = {"algorithm": "vdn", "out": tmp_path / "parallel", "epochs": 8, "lr": 0.01, **SHORT}
    assert ts.train(lambda: aec_to_parallel(in_turns()), **options).mean_return == 0.5


class Secret(Toy):
    """Everyone is paid a coin toss, which only `state()` shows."""

    def play(self, actions):
        return dict.fromkeys(self.agents, self.secret)

    def state(self):
        return np.array([self.secret, self.time])


class Told(Secret):
    """Only the second agent sees it."""

    state = ParallelEnv.state

    def observe(self, agent):
        return np.float32([self.secret * (agent == "agent_1")])


@pytest.mark.parametrize("build", [Secret, partial(Told, UNEQUAL)], ids=["state", "teammate"])
def test_a_central_critic_knows_what_the_agent_cannot_see(build, tmp_path):
    ts.train(build, central_critic=True, out=tmp_path, steps=16, lr=0.02, **SHORT)
    policy = ts.load(tmp_path)
    game = build()
    for seed in range(6):
        observations, _ = game.reset(seed)
        values = policy.value(observations, state=game.state() if build is Secret else None)
        assert values["agent_0"] == pytest.approx(game.secret, abs=0.2)
    if build is not Secret:
        with pytest.raises(ts.SetupError, match="whole team's observations"):
            policy.value(observations["agent_0"], agent="agent_0")


def test_qmix_explains_a_reward_by_the_envs_state(tmp_path):
    losses = []
    options = {"callback": lambda now: losses.append(now.figures.get("loss")), "lr": 0.02}
    ts.train(Secret, algorithm="qmix", out=tmp_path, epochs=8, **options, **SHORT)
    assert losses[-1] < 0.05  # Without the state it is the coin's variance, 1.


class Named(Secret):
    state_space = spaces.Dict(secret=spaces.Box(-1, 1, (1,)), time=spaces.Discrete(2))

    def state(self):
        return {"secret": np.float32([self.secret]), "time": self.time}


@pytest.mark.parametrize(
    "build", [Secret, Named, lambda: parallel_to_aec(Secret())], ids=["array", "dict", "turns"]
)
def test_the_state_is_that_of_each_envs_own_episode(build):
    ts.register("teams/secret", build)
    steps = ts.make("teams/secret", num_envs=3, seed=0).rollout(12, break_when_any_done=False)
    ended = steps["next", "done"][..., 0]
    paid = steps["next", "agents", "reward"][..., 0, 0][ended]
    assert set(paid.tolist()) == {-1, 1}
    assert torch.equal(steps["state"][..., 0][ended], paid)
    assert torch.equal(steps["next", "state"][..., -1], ended.float())


def test_naming_the_agents_vector_state_does_not_show_them_the_global_one():
    env = ts.select_observations(ts.with_mask(Secret()), mlp_keys=["state"])
    td = env.reset()
    assert td["agents", "state"].tolist() == [[0], [0]]
    assert td["state"][0].abs() == 1


class Counted(Secret):
    """Its state has `size` values, and fails after `good_calls` calls."""

    def __init__(self, size=2, good_calls=math.inf):
        super().__init__()
        self.size = size
        self.good_calls = good_calls
        self.calls = 0

    def state(self):
        self.calls += 1
        if self.calls > self.good_calls:
            raise KeyError("enemy")
        return np.full(self.size, self.secret)


@pytest.mark.parametrize("algorithm", ["ppo", "vdn"])
@pytest.mark.parametrize("wrap", [lambda game: game, ts.with_mask], ids=["raw", "masked"])
def test_a_run_that_needs_no_state_does_not_ask_for_it(algorithm, wrap, tmp_path):
    game = Counted()
    env = wrap(game)
    ts.train(env, algorithm=algorithm, out=tmp_path, frames=64, steps=16, eval_episodes=1)
    assert game.calls <= 1
    if env is not game:
        assert env.rollout(1)["state"].abs().tolist() == [[1, 1]]


def test_a_state_that_fails_later_stops_no_loop_of_ones_own():
    env = ts.with_mask(Counted(good_calls=3))
    with pytest.warns(UserWarning, match="KeyError"):
        steps = env.rollout(4, break_when_any_done=False)
    assert steps["state"][-1].isnan().all()


TEAM_LEARNERS = [{"algorithm": "qmix"}, {"central_critic": True}]


@pytest.mark.parametrize("learner", TEAM_LEARNERS, ids=str)
def test_a_large_state_is_read_for_a_learner_that_needs_it(learner, tmp_path):
    game = Counted(size=20_000)
    env = ts.with_mask(game)
    env.rollout(2)
    options = {"steps": 16, "hidden": (8,), "eval_episodes": 1, "out": tmp_path, **learner}
    ts.train(env, frames=32, **options)
    assert game.calls > 32
    build = partial(Counted, size=20_000)
    ts.train(ts.with_mask(build()), frames=48, resume=True, **options)
    policy = ts.load(tmp_path, env=ts.with_mask(build()))
    assert abs(ts.evaluate(policy, build, episodes=1).mean_return) == 1
    ts.train(build, init=tmp_path, out=tmp_path / "next", **TINY)


@pytest.mark.parametrize("learner", TEAM_LEARNERS, ids=str)
@pytest.mark.parametrize(
    "fault", [{"good_calls": 0}, {"good_calls": 5}, {"size": 300_000}], ids=str
)
def test_a_state_that_is_needed_and_cannot_be_read_is_refused(learner, fault, tmp_path):
    class Stateless(Counted):
        def state(self):
            return None

    with pytest.raises(ts.SpecError, match=r"state\(\).*or None"):
        ts.train(partial(Counted, **fault), out=tmp_path / "faulty", **learner, **TINY)
    ts.train(Stateless, out=tmp_path / "none", **learner, **TINY)


def test_a_state_that_shrinks_as_agents_leave_is_padded():
    class Shrinking(Shift):
        def state(self):
            return np.concatenate([[1.0] for _ in self.agents])

    env = ts.with_mask(Shrinking())
    steps = env.rollout(10, lambda td: td.set(("agents", "action"), torch.tensor([1, 0])))
    assert steps["state"].tolist() == [[1, 1]] + [[1, 0]] * 9


class Elimination(AECEnv):
    """Three players move in turn, three times. Action 1 wins 1 from each other player.

    The first is out after the first round.
    """

    metadata = {"name": "elimination"}  # noqa: RUF012

    def __init__(self, names=("player_0", "player_1", "player_2")):
        self.possible_agents = list(names)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def observe(self, agent):
        return np.float32([len(self.order) / 7])

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.order = self.agents + self.agents[1:] * 2
        self.agent_selection = self.order[0]
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict(self.rewards)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict(self.terminations)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.order.pop(0)
        self.rewards = dict.fromkeys(self.agents, -float(action))
        self.rewards[mover] = float(action) * (len(self.agents) - 1)
        self.terminations = dict.fromkeys(self.agents, not self.order)
        if len(self.order) == 4:
            self.terminations[self.agents[0]] = True
        self.agent_selection = self.order[0] if self.order else mover
        self._deads_step_first()


@pytest.mark.parametrize("algorithm", ["vdn", "qmix"])
def test_against_an_opponent_the_policy_learns_from_its_own_seat(algorithm, tmp_path):
    result = ts.train(Elimination, algorithm=algorithm, opponent="random", out=tmp_path, **SHORT)
    game = Elimination()
    game.reset()
    while game.order:
        mover = game.agent_selection
        is_out = game.terminations[mover]
        action = None if is_out else result.policy.act(game.observe(mover), agent=mover)
        assert action in (None, 1)
        game.step(action)


def test_a_team_trains_on_when_one_of_it_dies_on_the_enemys_move(tmp_path):
    build = partial(Elimination, ("red_0", "blue_0", "green_0"))
    ts.train(build, algorithm="vdn", out=tmp_path / "alone", **TINY)

    class Ambush(Elimination):
        def reset(self, seed=None, options=None):
            super().reset()
            red, teammate, blue = self.agents
            self.order = [red, teammate, blue, blue, teammate, blue, teammate]

    build = partial(Ambush, ("red_0", "red_1", "blue_0"))
    assert ts.train(build, algorithm="vdn", out=tmp_path / "pair", **TINY).frames == 64


def test_qmix_on_thousands_of_agents_is_refused_and_vdn_trains_them(tmp_path):
    class Crowd:
        def get_env_info(self):
            return {"n_agents": 3_000, "n_actions": 2, "obs_shape": 8}

        def reset(self):
            pass

        def get_obs(self):
            return np.zeros((3_000, 8))

        def get_avail_actions(self):
            return np.ones((3_000, 2))

        def step(self, actions):
            return 1.0, True, {}

    options = {"frames": 2, "num_envs": 1, "steps": 2, "eval_episodes": 1, "epochs": 1}
    with pytest.raises(ts.SetupError, match=r'3,000 agents.*"vdn"'):
        ts.train(Crowd, algorithm="qmix", out=tmp_path / "qmix", **options)
    with pytest.raises(ts.SetupError, match="3,000 agents"):
        ts.make_loss("qmix", ts.MaskedQPolicy(ts.with_mask(Crowd())))
    assert ts.train(Crowd, algorithm="vdn", out=tmp_path / "vdn", **options).mean_return == 1


def test_a_marked_dead_that_cannot_be_asked_is_refused():
    simulator = shift_on_vmas()
    simulator.scenario.marked_dead = torch.zeros(1, 2)
    with pytest.raises(ts.SpecError, match=r"def marked_dead\(self, agent\)"):
        ts.with_mask(simulator)
