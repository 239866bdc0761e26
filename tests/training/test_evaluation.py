import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import ParallelEnv

import torchspecs as ts
from tests.losses.games import Market
from tests.toys import Bandit, Ring
from torchspecs.evaluation import evaluator as evaluation
from torchspecs.evaluation.evaluator import Evaluator
from torchspecs.simulators.gym.adapter import GymBatch


def evaluate(env, policy, episodes, **stops):
    return Evaluator(env, policy).play(episodes, **stops)


def rings(length):
    env = ts.with_mask(gym.vector.SyncVectorEnv([lambda: Ring(length=length)] * 8))
    return env, ts.MaskedPolicy(env)


@pytest.mark.parametrize(("target", "episodes", "complete"), [(2.1, 16, False), (2, 40, True)])
def test_an_evaluation_stops_early_only_when_clearly_below_its_target(target, episodes, complete):
    result = evaluate(*rings(2), 40, stop_below=target)
    assert (result.mean_return, result.episodes, result.is_complete) == (2, episodes, complete)


def test_an_endless_episode_is_cut_and_counted(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 6)
    assert evaluate(*rings(99), 8).cut_episodes == 8
    assert evaluate(*rings(4), 24).episodes == 24  # The limit is per episode.


def test_the_opponent_plays_at_random_and_not_by_the_policy():
    def first_free_square(td):
        return td.set(("player", "action"), td["player", "action_mask"].int().argmax(-1))

    # Against itself this policy wins exactly the games that it starts, for a mean return of 0.
    result = evaluate(ts.make("pettingzoo/tictactoe", num_envs=20, seed=0), first_free_square, 300)
    assert result.mean_return > 0.1


def test_the_policy_is_evaluated_greedily():
    env, net = ts.with_mask(Bandit(spaces.Discrete(2), float)), torch.nn.Linear(2, 2)
    net.weight.data, net.bias.data = torch.zeros(2, 2), torch.tensor([0, 0.01])
    assert evaluate(env, ts.MaskedPolicy(env, net), 30).mean_return == 1


def test_an_evaluation_that_is_cut_short_does_not_favour_short_episodes():
    env = ts.with_mask(GymBatch([Ring(length=1), Ring(length=9)]))
    result = evaluate(env, ts.MaskedPolicy(env), 100, enough=lambda frames, _: frames > 20)
    assert (result.mean_return, result.episodes, result.is_complete) == (5, 4, False)


@pytest.mark.parametrize("task", ["gym/CartPole-v1", "pettingzoo/tictactoe", "demo/skirmish"])
def test_counting_in_batches_gives_the_figures_of_counting_at_each_step(task, monkeypatch):
    def result():
        torch.manual_seed(0)
        env = ts.make(task, num_envs=3, seed=0)
        return vars(evaluate(env, ts.MaskedPolicy(env), 40))

    batched = result()
    monkeypatch.setattr(evaluation, "_FRAMES_PER_BATCH", 1)
    stepwise = result()
    assert stepwise["frames"] <= batched.pop("frames") <= 1.125 * stepwise.pop("frames")
    for name in ("episodes", "mean_return", "standard_error", "figures"):
        assert batched[name] == pytest.approx(stepwise[name])


def test_an_env_may_refill_its_reward_tensor():
    class Refilling(Market):
        paid = torch.zeros(2, 1)

        def _step(self, tensordict):
            return super()._step(tensordict).set("reward", self.paid.fill_(self.t))

    env = ts.with_mask(Refilling(envs=2))
    result = evaluate(env, ts.MaskedPolicy(env), 60)
    assert (result.mean_return, result.standard_error) == (1 + 2 + 3, 0)


@pytest.mark.slow
def test_a_parallel_env_is_evaluated():
    env = ts.with_mask(ParallelEnv(2, lambda: ts.with_mask(Ring(length=2)), mp_start_method="fork"))
    try:
        assert evaluate(env, ts.MaskedPolicy(env), 4).mean_return == 2
    finally:
        env.close(raise_if_closed=False)
