"""Each example learns. They seed themselves; a comment gives the score of an untrained policy."""

import pytest

from examples import dqn_taxi, qmix_own_env, qmix_vmas, sac

pytestmark = pytest.mark.slow


def test_the_dqn_example_solves_taxi():
    assert dqn_taxi.main(frames=40_000, episodes=50) > 0  # -200


def test_the_qmix_example_learns_to_approach_the_goals():
    assert qmix_vmas.main(rounds=6, num_envs=32, steps=50, updates=60)[-1] > 2  # -1.3


def test_discrete_sac_and_torchrls_continuous_sac_both_learn():
    on_cartpole, on_pendulum = sac.main(frames=15_000, updates=40)
    assert on_cartpole > 70  # 27
    assert on_pendulum > -800  # -1,140


def test_qmix_spreads_the_crews_of_an_own_env(tmp_path):
    result = qmix_own_env.main(frames=15_000, out=tmp_path)
    assert (result.mean_return > 600, result.illegal_actions) == (True, 0)  # 490
