import pytest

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
