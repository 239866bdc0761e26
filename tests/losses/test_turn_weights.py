"""Averages in a turn-based game count only the agents that moved."""

import pytest
import torch

import torchspecs as ts


def test_advantages_are_standardised_over_the_agents_that_moved():
    env = ts.make("pettingzoo/tictactoe", num_envs=4, seed=0)
    policy = ts.MaskedPolicy(env)
    loss = ts.make_loss("ppo", policy, normalize_advantage=True, reduction="none")
    batch = loss.value_estimator(env.rollout(20, policy, break_when_any_done=False))
    moved = batch["player", "credited"]
    advantage = batch["player", "advantage"][moved].double().numpy()[:, 0]
    expected = (advantage - advantage.mean()) / advantage.std(ddof=1)
    # The weights have not changed, so the ratio is 1 and the objective is the advantage.
    assert (-loss(batch)["loss_objective"][moved]).tolist() == pytest.approx(expected, abs=1e-4)


def test_priority_weights_apply_to_the_agents_that_moved():
    env = ts.make("pettingzoo/tictactoe", num_envs=4, seed=0)
    policy = ts.MaskedQPolicy(env)
    batch = env.rollout(20, policy, break_when_any_done=False)
    batch["priority_weight"] = weight = torch.rand(4, 20)
    found = ts.make_loss("dqn", policy)(batch)["loss"].item()
    error = batch["td_error"][..., 0].double()  # One agent moves per step.
    assert found == pytest.approx(((weight * error).sum() / weight[error > 0].sum()).item())
