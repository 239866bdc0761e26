import socket

import pytest

import torchspecs as ts
from tests.docs_code import ROOT
from tests.training import worker_checks


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    interfaces = [name for _, name in socket.if_nameindex()]
    routes = [line.split()[0] for line in open("/proc/net/route")][1:]  # noqa: SIM115
    if "lo" not in interfaces or set(routes) - {"lo"}:
        pytest.fail("Ray must not reach a network here: run this through .ci/suites/ray.sh")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def test_workers_get_rules_hooks_missions_seeds_and_weights():
    worker_checks.workers_get_rules_hooks_missions_seeds_and_weights("local")


def test_the_pool_reaches_the_workers():
    worker_checks.the_pool_reaches_the_workers("local")


def test_a_dead_worker_ends_the_run_and_it_resumes(tmp_path):
    worker_checks.a_dead_worker_ends_the_run_and_it_resumes("local", tmp_path)


def test_an_error_in_a_worker_reaches_the_caller(tmp_path):
    error = ts.NoLegalActionError("all are shut")
    worker_checks.an_error_in_a_worker_reaches_the_caller(
        "local", tmp_path, error, ts.NoLegalActionError, "^all are shut"
    )


def test_a_cluster_that_is_too_small_is_refused(tmp_path):
    with pytest.raises(ts.SetupError, match="512 workers need as many CPUs"):
        ts.train(
            "gym/CartPole-v1", num_envs=512, workers=512, eval_episodes=1, ray="local", out=tmp_path
        )
