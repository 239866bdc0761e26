import math

import pytest

from examples import dqn_taxi, qmix_vmas, sac

pytestmark = pytest.mark.slow


def test_the_dqn_example_runs_and_never_pays_taxis_fine():
    # A pick-up or drop-off that the mask forbids would cost 10, where a step costs 1.
    assert dqn_taxi.main(frames=800, episodes=4) >= -200


def test_the_qmix_example_runs():
    rewards = qmix_vmas.main(rounds=2, num_envs=2, steps=5, updates=2)
    assert [math.isfinite(reward) for reward in rewards] == [True, True]


def test_discrete_sac_and_torchrls_continuous_sac_run_on_our_envs():
    on_cartpole, on_pendulum = sac.main(frames=400, updates=2)
    assert on_cartpole > 0 > on_pendulum
