"""Dead and waiting agents teach nothing, and lose none of their rewards."""

import numpy as np
import pettingzoo
import pytest
import torch
from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.models import GruConfig
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseWrapper
from torchrl.envs import PettingZooWrapper

import torchspecs as ts
from tests.integration.benchmarl.market import ALGORITHMS, build, model_that, run

pytestmark = pytest.mark.filterwarnings("ignore:No episode terminated")

ACTIVE = ("agents", "active")
LENGTH = 6
GAMMA = 0.9
LONG = {
    "gamma": GAMMA,
    "on_policy_n_envs_per_worker": 4,
    "off_policy_n_envs_per_worker": 4,
    "evaluation": False,
}


def noise():
    return torch.randn(2).numpy()


class Skirmish(ParallelEnv):
    """Each step pays the agents 0.2 and 1.0. The first dies of action 0."""

    possible_agents = ["agent_0", "agent_1"]  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.steps = 0
        return {agent: noise() for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.steps += 1
        present = self.agents
        ended = dict.fromkeys(present, self.steps == LENGTH)
        if actions.get("agent_0") == 0:
            ended["agent_0"] = True
        self.agents = [agent for agent in present if not ended[agent]]
        observations = {agent: noise() for agent in present}
        rewards = {agent: 0.2 if agent == "agent_0" else 1.0 for agent in present}
        cut = dict.fromkeys(present, False)
        return observations, rewards, ended, cut, {agent: {} for agent in present}


class Battle:
    """SMAC's interface. The first unit dies of action 2, and the team is paid at the end."""

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 2}

    def reset(self):
        self.steps = 0
        self.alive = [True, True]

    def get_obs(self):
        return [noise(), noise()]

    def get_avail_agent_actions(self, agent):
        return [0, 1, 1] if self.alive[agent] else [1, 0, 0]

    def step(self, actions):
        self.steps += 1
        self.alive[0] &= actions[0] != 2
        return float(self.steps == LENGTH), self.steps == LENGTH, {}


class WrappedSkirmish(PettingZooClass):
    """As BenchMARL's own PettingZoo tasks are built."""

    def __init__(self):
        super().__init__("skirmish", {"max_cycles": LENGTH})

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        groups = {"agents": list(Skirmish.possible_agents)}
        options = {"categorical_actions": True, "use_mask": True, "done_on_any": False}
        return lambda: PettingZooWrapper(Skirmish(), group_map=groups, **options)

    def supports_discrete_actions(self):
        return True


ts.register("test/skirmish", Skirmish)
ts.register("test/battle", Battle)
ts.register("test/battle-in-workers", lambda: ts.with_mask(Battle()))


def processed(experiment, batch, group="agents"):
    return experiment.algorithm.process_batch(group, batch.clone())


def gradients(experiment, batch, terms):
    """The gradient of each of these terms, as one vector."""
    loss = experiment.losses["agents"]
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    values = loss(processed(experiment, batch).reshape(-1))
    total = sum(value for name, value in values.items() if name in terms)
    parts = torch.autograd.grad(total, weights, allow_unused=True)
    return torch.cat([part.flatten() for part in parts if part is not None])


def with_other_views_for_the_dead(batch):
    changed = batch.clone()
    for td in (changed, changed["next"]):
        td["agents", "observation"][~td[ACTIVE]] = 9.0
    return changed


POLICY_TERMS = {"loss_objective", "loss_entropy", "loss_actor", "loss_alpha"}
ALL_TERMS = POLICY_TERMS | {"loss", "loss_critic", "loss_qvalue"}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("task", ["test/skirmish", WrappedSkirmish()], ids=["ours", "torchrls"])
def test_an_agent_that_has_left_gives_no_gradient(tmp_path, algorithm, task):
    experiment = build(tmp_path, algorithm, task, config=LONG)
    batch = next(iter(experiment.collector))
    changed = with_other_views_for_the_dead(batch)
    dead = ~batch[ACTIVE]
    assert dead.any()
    changed["agents", "action"][dead] = (batch["agents", "action"][dead] + 1) % 3
    expected = gradients(experiment, batch, ALL_TERMS)
    assert expected.any()
    torch.testing.assert_close(gradients(experiment, changed, ALL_TERMS), expected)
    experiment.close()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_dead_unit_gives_no_gradient(tmp_path, algorithm):
    experiment = build(tmp_path, algorithm, "test/battle", config=LONG)
    batch = next(iter(experiment.collector))
    assert not batch[ACTIVE].all()
    changed = with_other_views_for_the_dead(batch)
    expected = gradients(experiment, batch, ALL_TERMS)
    torch.testing.assert_close(gradients(experiment, changed, ALL_TERMS), expected)
    experiment.close()


@pytest.mark.parametrize("algorithm", ["ippo", "mappo"])
@pytest.mark.parametrize("task", ["test/battle", "test/battle-in-workers"])
def test_a_dead_unit_keeps_the_teams_discounted_reward_and_has_no_loss(tmp_path, algorithm, task):
    config = algorithm_config_registry[algorithm].get_from_yaml()
    config.lmbda = 1.0
    experiment = build(tmp_path, config, task, config=LONG)
    batch = processed(experiment, next(iter(experiment.collector)))
    agents = batch["agents"]
    returns = GAMMA ** torch.arange(LENGTH - 1, -1, -1).reshape(LENGTH, 1)
    targets = agents["value_target"][:, :LENGTH, :, 0]
    torch.testing.assert_close(targets, returns.expand_as(targets), atol=1e-5, rtol=0)
    terms = experiment.losses["agents"](batch.reshape(-1))
    advantage = agents["advantage"][agents["active"]].double().mean()
    assert terms["loss_objective"].item() == pytest.approx(-advantage.item(), abs=1e-5)
    errors = (agents["state_value"] - agents["value_target"]).double().square()
    errors = errors[agents["active"]]
    assert terms["loss_critic"].item() == pytest.approx(errors.mean().item(), rel=1e-4)
    experiment.close()


@pytest.mark.parametrize("algorithm", ["vdn", "qmix"])
def test_a_team_is_not_paid_for_losing_a_teammate(tmp_path, algorithm):
    experiment = build(tmp_path, algorithm, "test/skirmish", config=LONG)
    batch = processed(experiment, next(iter(experiment.collector)))
    expected = torch.where(batch[ACTIVE].all(-1, keepdim=True), 0.6, 0.5)
    torch.testing.assert_close(batch["next", "reward"], expected)
    experiment.close()


def turns(batch):
    """Each move whose outcome the batch holds: its place, its reward, and its last step."""
    active = batch["player", "active"]
    following = batch["next", "player"]
    for env, step, player in active.nonzero().tolist():
        reward = 0.0
        for last in range(step, batch.shape[1]):
            reward += following["reward"][env, last, player].item()
            if following["active"][env, last, player] or following["done"][env, last, player]:
                yield (env, step, player), reward, (env, last, player)
                break


def test_ppo_credits_a_move_with_all_that_follows_until_the_players_next_turn(tmp_path):
    experiment = build(tmp_path, "ippo", "pettingzoo/tictactoe", config=LONG)
    experiment.losses["player"].value_estimator.lmbda.fill_(0.0)
    batch = next(iter(experiment.collector))
    learned = processed(experiment, batch, "player")
    following = learned["next", "player"]
    errors = []
    for move, reward, last in turns(batch):
        value = 0.0 if following["terminated"][last] else following["state_value"][last].item()
        errors.append(reward + GAMMA * value - learned["player", "state_value"][move].item())
    terms = experiment.losses["player"](learned.reshape(-1))
    assert terms["loss_critic"].item() == pytest.approx(np.square(errors).mean(), rel=1e-4)
    assert terms["loss_objective"].item() == pytest.approx(-np.mean(errors), abs=1e-5)
    experiment.close()


class Board(BaseWrapper):
    def state(self):
        return np.float32(self.unwrapped.board.squares)


def test_a_move_leads_to_the_global_state_of_the_players_next_turn(tmp_path):
    ts.register("test/board", lambda: Board(pettingzoo.make("aec", "classic/tictactoe-v3")))
    experiment = build(tmp_path, "masac", "test/board", config=LONG)
    batch = next(iter(experiment.collector))
    learned = processed(experiment, batch, "player")
    moves = list(turns(batch))
    assert any(move != last for move, _, last in moves)
    for move, _, last in moves:
        assert torch.equal(learned["next", "state"][move[:2]], batch["next", "state"][last[:2]])
    experiment.close()


def stones_and_cell(features):
    return features.sum(-1, keepdim=True) + torch.arange(9) / 10


def _values_count_stones(model, td):
    td[model.out_key] = stones_and_cell(td["player", "features"]) + 0 * td[model.out_key]


def test_q_learning_bootstraps_from_the_players_next_turn(tmp_path):
    model = model_that(_values_count_stones)
    experiment = build(tmp_path, "iql", "pettingzoo/tictactoe", model, config=LONG)
    batch = next(iter(experiment.collector))
    following = batch["next", "player"]
    errors = []
    rewards = set()
    for move, reward, last in turns(batch):
        values = stones_and_cell(following["features"][last])[following["action_mask"][last]]
        value = 0.0 if following["terminated"][last] else values.max().item()
        own = stones_and_cell(batch["player", "features"][move])[batch["player", "action"][move]]
        errors.append(reward + GAMMA * value - own.item())
        rewards.add(reward)
    assert -1 in rewards  # The loser's, which comes with the winner's move.
    loss = experiment.losses["player"](processed(experiment, batch, "player").reshape(-1))["loss"]
    assert loss.item() == pytest.approx(np.square(errors).mean(), rel=1e-4)
    experiment.close()


@pytest.mark.parametrize("task", ["test/skirmish", "test/battle", "pettingzoo/tictactoe"])
@pytest.mark.parametrize("algorithm", ["iql", "qmix", "mappo", "masac"])
def test_it_trains(tmp_path, algorithm, task):
    run(tmp_path, algorithm, task, config=LONG)


@pytest.mark.parametrize("algorithm", ["iql", "mappo", "isac"])
def test_a_recurrent_model_trains_in_turns(tmp_path, algorithm):
    model = GruConfig.get_from_yaml()
    model.hidden_size = 8
    model.mlp_num_cells = [8]
    run(tmp_path, algorithm, "pettingzoo/tictactoe", model, config=LONG)


@pytest.mark.parametrize("algorithm", ["iql", "isac"])
def test_the_dead_do_not_raise_a_steps_priority(tmp_path, algorithm):
    experiment = build(tmp_path, algorithm, "test/skirmish", config=LONG)
    steps = processed(experiment, next(iter(experiment.collector))).reshape(-1)
    experiment.losses["agents"](steps)
    priority = steps["agents", "td_error"].reshape(steps[ACTIVE].shape)
    assert torch.equal(priority > 0, steps[ACTIVE])
    experiment.close()
