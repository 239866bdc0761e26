import pytest

import torchspecs as ts
from tests.training import worker_checks


@pytest.mark.slow
def test_workers_get_rules_hooks_missions_seeds_and_weights():
    worker_checks.workers_get_rules_hooks_missions_seeds_and_weights(None)


@pytest.mark.slow
def test_a_dead_worker_ends_the_run_and_it_resumes(tmp_path):
    worker_checks.a_dead_worker_ends_the_run_and_it_resumes(None, tmp_path)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_pool_plays_each_batch_with_new_weights(workers):
    worker_checks.the_pool_reaches_the_workers(None, workers)


def test_envs_must_divide_among_the_workers(tmp_path):
    with pytest.raises(ts.SetupError, match="multiple of 3"):
        ts.train("gym/CartPole-v1", num_envs=4, workers=3, out=tmp_path)
