"""Death is not a wait: time goes on for a dead agent that still shares its team's rewards."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from tensordict.nn import TensorDictModule
from torch import nn

import torchspecs as ts
from tests.envs.smac_toys import Lite

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
GAMMA = 0.9
NO_OP, WAIT, DIE = range(3)


class Vigil:
    """A SMAC-style pair. At the end it gets 1.0 if both live, and else `after_a_death`.

    The first `mortals` agents may kill themselves in the first `chances` steps. The dead observe
    zeros, as in SMAC. The first agent alone pays a `fee` at every step.
    """

    def __init__(
        self, length=40, after_a_death=0.8, mortals=1, chances=1, times_out=False, fee=0.0
    ):
        self.fee = fee
        self.length = length
        self.after_a_death = after_a_death
        self.mortals = mortals
        self.chances = chances
        self.times_out = times_out

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 3}

    def reset(self):
        self.time = 0
        self.alive = [True, True]

    def get_obs(self):
        seen = np.float32([1, self.time / self.length, all(self.alive)])
        return [seen * alive for alive in self.alive]

    def get_avail_agent_actions(self, agent):
        may_die = agent < self.mortals and self.time < self.chances
        return [0, 1, int(may_die)] if self.alive[agent] else [1, 0, 0]

    def step(self, actions):
        for agent, action in enumerate(actions):
            assert self.get_avail_agent_actions(agent)[action]
            self.alive[agent] &= action != DIE
        self.time += 1
        over = self.time == self.length
        prize = 1.0 if all(self.alive) else self.after_a_death
        rewards = [prize * over - self.fee, prize * over]
        return rewards, over, {"episode_limit": over and self.times_out}


def exact(tensor):
    return tensor.detach().double().numpy()


def linear(layer, td):
    return exact(td["observation"]) @ exact(layer.weight).T + exact(layer.bias)


def played(policy_class, seed, **options):
    """A policy on a linear net, and 20 steps of it, in which agents die."""
    torch.manual_seed(seed)
    env = ts.with_mask(Vigil(length=6, chances=4, **options))
    net = nn.Linear(3, 3)
    explores = {"epsilon": 1.0} if policy_class is ts.MaskedQPolicy else {}
    policy = policy_class(env, net, **explores)
    with torch.no_grad():
        batch = env.rollout(20, policy, break_when_any_done=False)
    return policy, net, batch


def with_stand_ins(values, agents, shared=True):
    """`[time, 2]` values in which a dead agent has its living teammate's, and who has either."""
    alive = agents["active"].numpy()
    borrows = ~alive & alive[:, ::-1] & shared
    return np.where(borrows, values[:, ::-1], values), alive | borrows


def targets(batch, rewards, future, bootstraps):
    """Discounted rewards, up to a step that bootstraps or ends an episode or the batch."""
    ahead = rewards + GAMMA * future
    for time in reversed(range(len(batch) - 1)):
        if not batch["next", "done"][time]:
            goes_on = rewards[time] + GAMMA * ahead[time + 1]
            ahead[time] = np.where(bootstraps[time], ahead[time], goes_on)
    return ahead


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.booleans(), st.sampled_from([0, 0.1]))
def test_ppo_discounts_at_every_step_of_the_dead(seed, times_out, fee):
    policy, _, batch = played(ts.MaskedPolicy, seed, mortals=2, times_out=times_out, fee=fee)
    layer = nn.Linear(3, 1)
    critic = TensorDictModule(layer, [("agents", "observation")], [("agents", "state_value")])
    loss = ts.make_loss("ppo", policy, critic=critic, gamma=GAMMA, lmbda=0.7, loss_critic_type="l2")
    loss.value_estimator(batch)
    now, then = batch["agents"], batch["next", "agents"]
    value, _ = with_stand_ins(linear(layer, now)[..., 0], now, not fee)
    future, covered = with_stand_ins(linear(layer, then)[..., 0], then, not fee)
    future = future * ~batch["next", "terminated"].numpy()
    advantage = exact(then["reward"])[..., 0] + GAMMA * future - value
    for time in reversed(range(len(batch) - 1)):
        if not batch["next", "done"][time]:
            advantage[time] += GAMMA * np.where(covered[time], 0.7, 1) * advantage[time + 1]
    np.testing.assert_allclose(batch["agents", "advantage"][..., 0], advantage, atol=1e-5)
    out = loss(batch)
    alive = batch["agents", "active"].numpy()
    assert out["loss_objective"].item() == pytest.approx(-advantage[alive].mean(), abs=1e-5)
    errors = advantage + value - linear(layer, now)[..., 0]
    assert out["loss_critic"].item() == pytest.approx(np.square(errors).mean(), rel=1e-4)


def values_and_targets(net, batch):
    """Each agent's Q-value and its best next one, which is 0 after a termination."""
    now, then = batch["agents"], batch["next", "agents"]
    value = np.take_along_axis(linear(net, now), now["action"].numpy()[..., None], -1)[..., 0]
    future = np.where(then["action_mask"], linear(net, then), -np.inf).max(-1)
    return value, future * ~batch["next", "terminated"].numpy()


@pytest.mark.parametrize("times_out", [False, True])
def test_iql_bootstraps_the_dead_from_the_living_on_shuffled_steps(times_out):
    policy, net, batch = played(ts.MaskedQPolicy, 0, times_out=times_out)
    batch = batch[torch.randperm(len(batch))]
    dead = ~batch["agents", "active"]
    assert dead.any()
    value, future = values_and_targets(net, batch)
    future, _ = with_stand_ins(future, batch["next", "agents"])
    errors = value - exact(batch["next", "agents", "reward"])[..., 0] - GAMMA * future
    batch["agents", "action"][dead] = DIE  # The env sends the no-op, whatever is stored.
    loss = ts.make_loss("iql", policy, gamma=GAMMA)
    assert loss(batch)["loss"].item() == pytest.approx(np.square(errors).mean(), rel=1e-5)


@pytest.mark.parametrize("fee", [0, 0.1], ids=["shared rewards", "own rewards"])
def test_iql_sums_the_rewards_of_the_dead_for_whom_no_one_stands_in(fee):
    policy, net, batch = played(ts.MaskedQPolicy, 0, mortals=2, fee=fee)
    value, future = values_and_targets(net, batch)
    future, covered = with_stand_ins(future, batch["next", "agents"], not fee)
    assert not covered.all()
    rewards = exact(batch["next", "agents", "reward"])[..., 0]
    expected = targets(batch, rewards, future, covered)
    if fee:  # What the living expect beyond the rewards that they then got counts for the dead too.
        summed = targets(batch, rewards, future, covered.all(-1, keepdims=True))
        one_step = rewards + GAMMA * future
        lag = ((one_step - summed) * covered)[:, ::-1]
        expected = np.where(covered, one_step, summed + lag)
    errors = value - expected
    loss = ts.make_loss("iql", policy, gamma=GAMMA)
    assert loss(batch)["loss"].item() == pytest.approx(np.square(errors).mean(), rel=1e-5)


def test_vdn_discounts_the_steps_on_which_the_whole_team_is_dead():
    policy, net, batch = played(ts.MaskedQPolicy, 0, mortals=2)
    alive = batch["agents", "active"].numpy()
    alive_next = batch["next", "agents", "active"].numpy()
    assert not alive.any(-1).all()
    value, future = values_and_targets(net, batch)
    value = (value * (alive | ~alive.any(-1, keepdims=True))).sum(-1)
    future = (future * (alive_next | ~alive_next.any(-1, keepdims=True))).sum(-1)
    rewards = exact(batch["next", "agents", "reward"])[:, 0, 0]
    errors = value - targets(batch, rewards, future, alive_next.any(-1))
    loss = ts.make_loss("vdn", policy, gamma=GAMMA)
    assert loss(batch)["loss"].item() == pytest.approx(np.square(errors).mean(), rel=1e-5)


def test_sac_learns_the_value_of_the_dead_and_takes_its_entropy_over_the_living():
    policy, net, batch = played(ts.MaskedPolicy, 0)
    critic = nn.Linear(3, 3)
    options = {"gamma": GAMMA, "alpha_init": 0.5, "loss_function": "l2"}
    out = ts.make_loss("sac", policy, critic=[critic], **options)(batch)

    def soft_value(td):
        weights = np.exp(linear(net, td)) * td["action_mask"].numpy()
        chances = weights / weights.sum(-1, keepdims=True)
        entropy = -(chances * np.log(np.where(chances > 0, chances, 1))).sum(-1)
        return (chances * linear(critic, td)).sum(-1) + 0.5 * entropy, entropy

    future = soft_value(batch["next", "agents"])[0] * ~batch["next", "terminated"].numpy()
    future, _ = with_stand_ins(future, batch["next", "agents"])
    value = values_and_targets(critic, batch)[0]
    errors = value - exact(batch["next", "agents", "reward"])[..., 0] - GAMMA * future
    assert out["loss_qvalue"].item() == pytest.approx(np.square(errors).mean(), rel=1e-5)
    entropy = soft_value(batch["agents"])[1][batch["agents", "active"].numpy()]
    assert out["entropy"].item() == pytest.approx(entropy.mean(), rel=1e-5)


@pytest.mark.parametrize("whole", [False, True], ids=["run", "whole policy"])
def test_a_policy_of_an_earlier_release_does_not_take_the_dead_for_waiting(whole):
    folder = Path(__file__).parents[1] / "data" / "release_2" / "trained" / "mappo"
    if whole:
        policy = torch.load(folder / "policy.pt", weights_only=False)
    else:
        policy = ts.load(folder / "run")
    with torch.no_grad():
        episode = ts.with_mask(Lite()).rollout(10, policy)
    episode["next", "agents", "reward"].fill_(1)
    ts.make_loss("ppo", policy, gamma=0.5, lmbda=1).value_estimator(episode)
    discounted = sum(0.5**time for time in range(len(episode)))
    assert episode["agents", "value_target"][0, 0].item() == pytest.approx(discounted)


@pytest.mark.parametrize("algorithm", ["ppo", "iql", "sac"])
@pytest.mark.parametrize(("after_a_death", "best"), [(0.8, 1.0), (1.5, 1.5)])
def test_an_agent_kills_itself_only_if_that_pays(algorithm, after_a_death, best, tmp_path):
    env = partial(Vigil, length=8, after_a_death=after_a_death)
    options = {"frames": 6_000, "num_envs": 8, "steps": 16, "gamma": 0.95, "eval_episodes": 2}
    options |= {} if algorithm == "ppo" else {"tau": 0.2, "epochs": 4}
    result = ts.train(env, algorithm=algorithm, out=tmp_path, **options)
    assert result.mean_return == pytest.approx(best)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["iql", "sac"])
def test_a_team_does_not_die_because_the_values_of_the_living_are_slow_to_rise(algorithm, tmp_path):
    env = partial(Vigil, mortals=2)
    result = ts.train(env, algorithm=algorithm, out=tmp_path, frames=15_000, eval_episodes=2)
    assert result.mean_return == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "team"),
    [("iql", {}), ("sac", {}), ("iql", {"fee": 1e-4}), ("vdn", {"mortals": 2})],
)
def test_the_zeros_that_the_dead_observe_do_not_make_an_early_death_look_good(
    algorithm, team, tmp_path
):
    env = partial(Vigil, length=16, **team)
    options = {"frames": 10_000, "num_envs": 8, "steps": 32, "gamma": 0.87, "eval_episodes": 2}
    options |= {} if algorithm == "ppo" else {"tau": 0.2, "epochs": 4}
    result = ts.train(env, algorithm=algorithm, out=tmp_path, **options)
    assert result.mean_return > 0.99
